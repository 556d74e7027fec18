//! Bradley-Terry ratings: entry i beats j with probability σ(θᵢ − θⱼ), and a tie is half a win.
//!
//! θ has a normal prior with a standard deviation of 10 (about 1,700 points), which keeps an unbeaten entry
//! finite and moves others by next to nothing. The covariance is the sandwich H⁻¹ (B + λI) H⁻¹. Counting the
//! prior in the middle term keeps an unbeaten entry's interval wide, where its residuals alone would be zero.

use nalgebra::{DMatrix, DVector};

const PRIOR_PRECISION: f64 = 0.01;
const CENTRE: f64 = 1000.0;
const POINTS_PER_UNIT: f64 = 400.0 / std::f64::consts::LN_10;
const Z_95: f64 = 1.959_963_984_540_054;

/// Every battle between two entries, which are numbered from 0.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub left: usize,
    pub right: usize,
    pub left_wins: u32,
    pub right_wins: u32,
    pub ties: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rating {
    pub rating: f64,
    pub lower: f64,
    pub upper: f64,
    /// 1 + the number of entries whose lower bound is above this one's upper bound.
    pub rank: u32,
}

impl Match {
    /// Each kind of outcome: the left side's score, and how often it came.
    fn outcomes(&self) -> [(f64, f64); 3] {
        [(1.0, self.left_wins.into()), (0.0, self.right_wins.into()), (0.5, self.ties.into())]
    }

    fn expected(&self, strengths: &DVector<f64>) -> f64 {
        1.0 / (1.0 + (strengths[self.right] - strengths[self.left]).exp())
    }
}

/// Rates `entries` entries, with 95% intervals.
pub fn rate(entries: usize, matches: &[Match]) -> Vec<Rating> {
    if entries == 0 {
        return Vec::new();
    }
    let strengths = fit(entries, matches);
    let residuals = pair_matrix(entries, matches, |played| {
        let expected = played.expected(&strengths);
        played.outcomes().iter().map(|(score, count)| count * (score - expected).powi(2)).sum()
    });
    // Only differences mean anything, so the uncertainty of the common level is projected out.
    let centring = DMatrix::identity(entries, entries).add_scalar(-1.0 / entries as f64);
    let bread = information(&strengths, matches).solve(&centring);
    let covariance = bread.tr_mul(&(residuals * &bread));

    let bounds: Vec<_> = (0..entries)
        .map(|entry| {
            let rating = CENTRE + (strengths[entry] - strengths.mean()) * POINTS_PER_UNIT;
            let margin = Z_95 * covariance[(entry, entry)].max(0.0).sqrt() * POINTS_PER_UNIT;
            (rating, rating - margin, rating + margin)
        })
        .collect();
    let rank = |upper: f64| 1 + bounds.iter().filter(|(_, lower, _)| *lower > upper).count() as u32;
    bounds.iter().map(|&(rating, lower, upper)| Rating { rating, lower, upper, rank: rank(upper) }).collect()
}

/// Newton's method. Steps are capped, since the curvature is only good nearby.
fn fit(entries: usize, matches: &[Match]) -> DVector<f64> {
    let mut strengths = DVector::zeros(entries);
    for _ in 0..200 {
        let mut gradient = &strengths * -PRIOR_PRECISION;
        for played in matches {
            let expected = played.expected(&strengths);
            let surplus: f64 = played.outcomes().iter().map(|(score, count)| count * (score - expected)).sum();
            gradient[played.left] += surplus;
            gradient[played.right] -= surplus;
        }
        let step = information(&strengths, matches).solve(&gradient);
        let length = step.amax();
        strengths += step / (2.0 * length).max(1.0);
        if length < 1e-9 {
            break;
        }
    }
    strengths
}

fn information(strengths: &DVector<f64>, matches: &[Match]) -> nalgebra::Cholesky<f64, nalgebra::Dyn> {
    let matrix = pair_matrix(strengths.len(), matches, |played| {
        let expected = played.expected(strengths);
        played.outcomes().iter().map(|(_, count)| count * expected * (1.0 - expected)).sum()
    });
    matrix.cholesky().expect("the prior makes the matrix positive definite")
}

/// λI + Σ weight × (eᵢ − eⱼ)(eᵢ − eⱼ)ᵀ
fn pair_matrix(entries: usize, matches: &[Match], weight: impl Fn(&Match) -> f64) -> DMatrix<f64> {
    let mut matrix = DMatrix::identity(entries, entries) * PRIOR_PRECISION;
    for played in matches {
        let weight = weight(played);
        for (row, column) in [(played.left, played.right), (played.right, played.left)] {
            matrix[(row, row)] += weight;
            matrix[(row, column)] -= weight;
        }
    }
    matrix
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn duel(left_wins: u32, right_wins: u32, ties: u32) -> Vec<Rating> {
        rate(2, &[Match { left: 0, right: 1, left_wins, right_wins, ties }])
    }

    #[test]
    fn two_entries_match_the_closed_form() {
        // The gap is the log-odds, and its standard error is 1 / sqrt(n p (1-p)). Each entry takes half.
        let ratings = duel(750, 250, 0);
        assert!((ratings[0].rating - (1000.0 + 200.0 * 3f64.log10())).abs() < 0.01);
        let margin = Z_95 * POINTS_PER_UNIT / (1000.0f64 * 0.75 * 0.25).sqrt() / 2.0;
        assert!((ratings[0].upper - ratings[0].rating - margin).abs() < 0.01);
        assert_eq!((ratings[0].rank, ratings[1].rank), (1, 2));
    }

    #[test]
    fn a_tie_is_half_a_win() {
        assert!((duel(10, 0, 20)[0].rating - duel(20, 10, 0)[0].rating).abs() < 1e-6);
    }

    #[test]
    fn a_short_unbeaten_run_is_finite_and_proves_nothing() {
        let ratings = duel(2, 0, 0);
        assert!(ratings[0].rating > 1000.0 && ratings[0].upper.is_finite());
        assert_eq!((ratings[0].rank, ratings[1].rank), (1, 1));
        assert_eq!(duel(30, 0, 0)[1].rank, 2);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn the_fit_explains_every_entrys_score(played in prop::collection::vec((0..5usize, 1..5usize, 0..500u32, 0..5u32, 0..5u32), 1..10)) {
            let matches: Vec<_> = played
                .iter()
                .map(|&(left, offset, left_wins, right_wins, ties)| Match { left, right: (left + offset) % 5, left_wins, right_wins, ties })
                .collect();
            let ratings = rate(5, &matches);
            let mut surplus = [0.0; 5];
            for played in &matches {
                let expected = 1.0 / (1.0 + 10f64.powf((ratings[played.right].rating - ratings[played.left].rating) / 400.0));
                let total = f64::from(played.left_wins + played.right_wins + played.ties);
                let extra = f64::from(played.left_wins) + f64::from(played.ties) / 2.0 - total * expected;
                surplus[played.left] += extra;
                surplus[played.right] -= extra;
            }
            for (rating, surplus) in ratings.iter().zip(surplus) {
                prop_assert!((surplus - PRIOR_PRECISION * (rating.rating - 1000.0) / POINTS_PER_UNIT).abs() < 1e-5);
                prop_assert!(rating.lower < rating.rating && rating.rating < rating.upper);
            }
        }
    }
}
