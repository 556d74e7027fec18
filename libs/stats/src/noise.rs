//! Whether a difference or a trend is more than chance.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::comparison::RISK;
use crate::mean;

/// Half the width of Welch's 95% interval for the difference of two means. Each side needs at least two values.
pub fn margin_of_difference(first: &[f64], second: &[f64]) -> Option<f64> {
    let ((a, a_freedom), (b, b_freedom)) = (variance_of_mean(first)?, variance_of_mean(second)?);
    if a + b == 0.0 {
        return Some(0.0);
    }
    margin(a + b, (a + b).powi(2) / (a * a / a_freedom + b * b / b_freedom), RISK)
}

/// Half the width of Student's interval for the mean of at least two values, which misses it with probability `risk`.
pub(crate) fn margin_of_mean(values: &[f64], risk: f64) -> Option<f64> {
    let (variance, freedom) = variance_of_mean(values)?;
    margin(variance, freedom, risk)
}

/// Also returns the degrees of freedom.
fn variance_of_mean(values: &[f64]) -> Option<(f64, f64)> {
    let (centre, freedom) = (mean(values)?, values.len() as f64 - 1.0);
    let squares: f64 = values.iter().map(|value| (value - centre).powi(2)).sum();
    (freedom > 0.0).then(|| (squares / freedom / values.len() as f64, freedom))
}

fn margin(variance: f64, freedom: f64, risk: f64) -> Option<f64> {
    Some(StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(1.0 - risk / 2.0) * variance.sqrt())
}

/// A least-squares line, updated one point at a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trend {
    points: f64,
    mean: (f64, f64),
    xx: f64,
    xy: f64,
    yy: f64,
}

impl Trend {
    pub fn add(&mut self, x: f64, y: f64) {
        self.points += 1.0;
        let (dx, dy) = (x - self.mean.0, y - self.mean.1);
        self.mean = (self.mean.0 + dx / self.points, self.mean.1 + dy / self.points);
        self.xx += dx * (x - self.mean.0);
        self.xy += dx * (y - self.mean.1);
        self.yy += dy * (y - self.mean.1);
    }

    /// Whether the slope is above `least` by two standard errors.
    pub fn is_steeper_than(&self, least: f64) -> bool {
        let slope = self.xy / self.xx;
        let error = ((self.yy - slope * self.xy).max(0.0) / (self.points - 2.0) / self.xx).sqrt();
        self.points > 2.0 && slope - 2.0 * error > least
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_is_welchs() {
        // Both variances are 1, which gives 4 degrees of freedom and a t of 2.776.
        let margin = margin_of_difference(&[1.0, 2.0, 3.0], &[7.0, 8.0, 9.0]).unwrap();
        assert!((margin - 2.776 * (2.0f64 / 3.0).sqrt()).abs() < 0.002, "{margin}");
        // Two values against a constant have one degree of freedom, and a t of 12.706.
        let margin = margin_of_difference(&[1.0, 3.0], &[0.0, 0.0]).unwrap();
        assert!((margin - 12.706).abs() < 0.001, "{margin}");
        assert_eq!(margin_of_difference(&[1.0], &[7.0, 8.0]), None);
    }

    #[test]
    fn scatter_is_no_trend() {
        let fit = |values: [f64; 5]| {
            let mut trend = Trend::default();
            (0..).zip(values).for_each(|(x, y)| trend.add(f64::from(x), y));
            trend.is_steeper_than(0.5)
        };
        assert!(fit([0.0, 1.1, 1.9, 3.0, 4.0]));
        assert!(!fit([0.0, 9.0, -5.0, 9.0, 4.0]));
    }
}
