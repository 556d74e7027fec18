//! The model and its solver. Entry i beats j with probability σ(θᵢ − θⱼ + β·style), and a tie is half a win.
//!
//! θ and β have a normal prior with a standard deviation of 20 (about 3,500 points), which keeps an unbeaten entry
//! finite and moves others by next to nothing. The covariance is the sandwich H⁻¹ (B + λI) H⁻¹. Counting the
//! prior in the middle term keeps an unbeaten entry's interval wide, where its residuals alone would be zero.

use nalgebra::{Cholesky, DMatrix, DVector, Dyn};

use crate::Match;
use crate::style::{Contrast, FEATURES};

pub const PRIOR_PRECISION: f64 = 0.0025;
const MAX_STEPS: usize = 200;

pub struct Fit<'a> {
    /// The strengths θ, then the style weights β.
    pub parameters: DVector<f64>,
    entries: usize,
    matches: &'a [Match],
}

impl<'a> Fit<'a> {
    /// Newton's method. Steps are capped, since the curvature is only good nearby.
    pub fn new(entries: usize, matches: &'a [Match]) -> Self {
        let mut fit = Self { parameters: DVector::zeros(entries + FEATURES.len()), entries, matches };
        for _ in 0..MAX_STEPS {
            let step = fit.information().solve(&fit.gradient());
            let length = step.amax();
            fit.parameters += step / (2.0 * length).max(1.0);
            if length < 1e-7 {
                break;
            }
        }
        fit
    }

    /// The variance of each column's weighted sum of the parameters.
    pub fn variances(&self, weights: &DMatrix<f64>) -> Vec<f64> {
        let residuals = self.sum_of_squares(|played, expected| {
            let outcomes = [(1.0, played.left_wins), (0.0, played.right_wins), (0.5, played.ties)];
            outcomes.iter().map(|&(score, count)| f64::from(count) * (score - expected).powi(2)).sum()
        });
        let bread = self.information().solve(weights);
        let filled = residuals * &bread;
        bread.column_iter().zip(filled.column_iter()).map(|(bread, filled)| bread.dot(&filled).max(0.0)).collect()
    }

    /// The parameters that bear on a match, each with its factor.
    fn terms(&self, played: &Match) -> impl Iterator<Item = (usize, f64)> {
        let mut terms = [(played.left, 1.0); 2 + FEATURES.len()];
        terms[1] = (played.right, -1.0);
        for (feature, &factor) in played.style.iter().enumerate() {
            terms[2 + feature] = (self.entries + feature, factor.into());
        }
        terms.into_iter().take(if played.style == Contrast::default() { 2 } else { terms.len() })
    }

    fn expected(&self, played: &Match) -> f64 {
        let log_odds: f64 = self.terms(played).map(|(index, factor)| factor * self.parameters[index]).sum();
        1.0 / (1.0 + (-log_odds).exp())
    }

    fn gradient(&self) -> DVector<f64> {
        let mut gradient = &self.parameters * -PRIOR_PRECISION;
        for played in self.matches {
            let surplus = f64::from(played.battles()) * (played.win_rate() - self.expected(played));
            self.terms(played).for_each(|(index, factor)| gradient[index] += factor * surplus);
        }
        gradient
    }

    fn information(&self) -> Cholesky<f64, Dyn> {
        let matrix = self.sum_of_squares(|played, expected| f64::from(played.battles()) * expected * (1.0 - expected));
        matrix.cholesky().expect("the prior makes the matrix positive definite")
    }

    /// λI + Σ weight × xxᵀ, where x holds a match's terms.
    fn sum_of_squares(&self, weight: impl Fn(&Match, f64) -> f64) -> DMatrix<f64> {
        let size = self.parameters.len();
        let mut matrix = DMatrix::identity(size, size) * PRIOR_PRECISION;
        for played in self.matches {
            let weight = weight(played, self.expected(played));
            for (column, outer) in self.terms(played) {
                self.terms(played).for_each(|(row, inner)| matrix[(row, column)] += weight * outer * inner);
            }
        }
        matrix
    }
}
