// Gauss–Legendre quadrature over one step, for s from 0 to 1.
#pragma once

#include <cmath>
#include <numbers>
#include <utility>
#include <vector>

namespace quantumdyn {

struct GaussRule {
  std::vector<double> nodes;  // in rising order, so that those from the two ends add up to one
  std::vector<double> weights;

  // The nodes are the roots of a Legendre polynomial, found by Newton's method.
  explicit GaussRule(int count) {
    for (int i = 0; i < count; ++i) {
      double x = -std::cos(std::numbers::pi * (i + 0.75) / (count + 0.5));
      double slope = 1;
      for (int round = 0; round < 6; ++round) {
        double value = 1;
        double lower = 0;
        for (int n = 0; n < count; ++n)
          lower = std::exchange(value, ((2 * n + 1) * x * value - n * lower) / (n + 1));
        slope = count * (x * value - lower) / (x * x - 1);
        x -= value / slope;
      }
      nodes.push_back((1 + x) / 2);
      weights.push_back(1 / ((1 - x * x) * slope * slope));
    }
  }

  // The nodes that are enough for an error of `tail`, if the integrand is at most `largest` on the
  // Bernstein ellipse with the parameter `rho`. That error is below
  // (32/15) · largest · rho^(-2n) / (1 - rho⁻²): Trefethen, SIAM Review 50, 67 (2008), theorem 4.5.
  static double enough_nodes(double rho, double largest, double tail) {
    return std::log(2.14 * largest / (1 - 1 / (rho * rho)) / tail) / (2 * std::log(rho));
  }

  // The largest |s|, or |1 - s|, on that ellipse.
  static double reach(double rho) { return 0.5 + (rho + 1 / rho) / 4; }
};

}  // namespace quantumdyn
