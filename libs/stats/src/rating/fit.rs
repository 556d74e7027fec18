//! The Bradley-Terry fit. Entry i beats j with probability σ(θᵢ − θⱼ + β·style), and a tie is half a win.
//!
//! θ and β have a normal prior with a standard deviation of 20 (about 3,500 points), which keeps an unbeaten entry
//! finite and barely moves the others. The covariance is the sandwich estimator H⁻¹ (B + λI) H⁻¹, where H is the
//! information matrix, B comes from the squared residuals, and λ is the prior's precision. Counting the prior in the
//! middle term keeps an unbeaten entry's interval wide, where its residuals alone would be zero.
//!
//! An entry meets only those that are live with it. In the order in which entries retire, H therefore has a narrow
//! envelope, however long the history. The sandwich is dense, but it is minus the derivative of (H + t(B + λI))⁻¹ at
//! t = 0, so inverting that in dual numbers gives its diagonal exactly, within the same envelope.

use super::dual::{Dual, Number};
use super::envelope::{Envelope, Factors};
use super::terms::{self, Term};
use crate::Poll;
use crate::style::{Contrast, FEATURES};

pub const PRIOR_PRECISION: f64 = 0.0025;
/// With more entries than this, the prior is weakened so that its total pull stays the same. At full strength on
/// thousands of entries, it would flatten their progress over the years.
const ENTRIES_AT_FULL_PRIOR: f64 = 200.0;
const MAX_STEPS: usize = 200;
/// Newton's method stops after a step shorter than this, in log-odds. The remaining error is about its square.
const LAST_STEP: f64 = 1e-5;

/// An entry's strength minus its group's level, which is the mean strength of the group's reference entries.
#[derive(Clone, Copy, Default)]
pub struct Gap {
    pub estimate: f64,
    pub variance: f64,
}

pub struct Fit<'a> {
    /// The strengths θ, then the style weights β.
    parameters: Vec<f64>,
    /// For each entry, the index of its strength in `parameters`.
    places: Vec<usize>,
    /// For each parameter, the lowest index of one that shares a match with it. This is the shape of the envelope.
    firsts: Vec<usize>,
    /// The prior's precision, λ.
    prior: f64,
    terms: &'a [Term],
    voter_effects: Vec<f64>,
}

impl<'a> Fit<'a> {
    /// Fits by Newton's method. A step changes no match's log-odds by more than 1, since the quadratic approximation
    /// holds only nearby.
    pub fn new(poll: &Poll, terms: &'a [Term]) -> Self {
        let mut fit = Self::at_zero(poll.entries, terms);
        let mut information = Envelope::zeros(&fit.firsts);
        for _ in 0..MAX_STEPS {
            let mut step = Vec::from_iter(fit.parameters.iter().map(|value| -fit.prior * value));
            (0..step.len()).for_each(|place| information.add(place, place, fit.prior));
            for played in terms {
                let (battles, expected) = (played.weight, fit.expected(played));
                let surplus = played.score() - battles * expected;
                fit.each_factor(played, |place, factor| step[place] += factor * surplus);
                fit.add_square(&mut information, played, |factor| factor * battles * expected * (1.0 - expected));
            }
            let factors = information.factorize();
            factors.solve(&mut step);
            information = factors.into_zeros();

            let length = terms.iter().map(|played| fit.log_odds(played, &step).abs()).fold(0.0, f64::max);
            fit.parameters.iter_mut().zip(step).for_each(|(value, step)| *value += step / length.max(1.0));
            if length < LAST_STEP {
                break;
            }
        }
        Self { voter_effects: terms::voter_effects(poll, terms, |term| fit.expected(term)), ..fit }
    }

    /// Starts from zero, with the entries ordered by when they retired, which keeps the envelope narrow. Entries are
    /// numbered as they arrive, so an entry's highest-numbered opponent shows when it retired.
    fn at_zero(entries: usize, terms: &'a [Term]) -> Self {
        let mut latest = Vec::from_iter(0..entries);
        for played in terms {
            let earlier = played.left.min(played.right);
            latest[earlier] = latest[earlier].max(played.left.max(played.right));
        }
        let (mut order, mut places) = (Vec::from_iter(0..entries), vec![0; entries]);
        order.sort_by_key(|&entry| latest[entry]);
        order.into_iter().enumerate().for_each(|(place, entry)| places[entry] = place);

        let size = entries + FEATURES.len();
        let prior = PRIOR_PRECISION * (ENTRIES_AT_FULL_PRIOR / entries as f64).min(1.0);
        let fit =
            Self { parameters: vec![0.0; size], places, firsts: Vec::new(), prior, terms, voter_effects: Vec::new() };
        let mut firsts = Vec::from_iter(0..size);
        for played in terms {
            let first = fit.places[played.left].min(fit.places[played.right]);
            fit.each_factor(played, |place, _| firsts[place] = firsts[place].min(first));
        }
        Self { firsts, ..fit }
    }

    pub fn style_weight(&self, feature: usize) -> f64 {
        self.parameters[self.places.len() + feature]
    }

    pub fn strength(&self, entry: usize) -> f64 {
        self.parameters[self.places[entry]]
    }

    /// Measures each entry against its group's level, since only differences of strength mean anything. Each of
    /// `levels` gives, for each group, the members whose mean strength is the level. Also returns, for each of
    /// `leaders`, the variance of its gap to every entry.
    pub fn gaps<const N: usize>(
        &self,
        groups: &[Vec<usize>],
        levels: &[Vec<Vec<usize>>; N],
        leaders: &[usize],
    ) -> ([Vec<Gap>; N], Vec<Vec<f64>>) {
        let factors = self.sandwich().factorize();
        let mut from_leaders = Vec::from_iter(leaders.iter().map(|&leader| self.covariances(&factors, leader)));
        // One solve serves all groups, since they are independent unless a style weight links them.
        let has_style = self.terms.iter().any(|played| played.style != Contrast::default());
        let at_once = if has_style { 1 } else { groups.len().max(1) };
        let mut all = levels.each_ref().map(|levels| {
            let mut gaps = vec![Gap::default(); self.places.len()];
            for (groups, levels) in groups.chunks(at_once).zip(levels.chunks(at_once)) {
                let mut with_level = vec![Dual::default(); self.parameters.len()];
                for level in levels {
                    level.iter().for_each(|&entry| with_level[self.places[entry]].value = 1.0 / level.len() as f64);
                }
                factors.solve(&mut with_level);
                let covariance = |entry: usize| -with_level[self.places[entry]].slope;
                for (group, level) in groups.iter().zip(levels) {
                    let share = 1.0 / level.len() as f64;
                    let mean: f64 = level.iter().map(|&entry| self.strength(entry) * share).sum();
                    let of_mean: f64 = level.iter().map(|&entry| covariance(entry) * share).sum();
                    for &entry in group {
                        // An anchor's variance must be exactly zero despite rounding. This is clamped to zero below.
                        let variance =
                            if *level == [entry] { f64::NEG_INFINITY } else { of_mean - 2.0 * covariance(entry) };
                        gaps[entry] = Gap { estimate: self.strength(entry) - mean, variance };
                    }
                }
            }
            gaps
        });
        let own = factors.diagonal_of_inverse();
        for (gap, &place) in all.iter_mut().flat_map(|gaps| gaps.iter_mut().zip(&self.places)) {
            gap.variance = (gap.variance - own[place].slope).max(0.0);
        }
        for (&leader, variances) in leaders.iter().zip(&mut from_leaders) {
            for (variance, &place) in variances.iter_mut().zip(&self.places) {
                *variance = -own[self.places[leader]].slope - own[place].slope - 2.0 * *variance;
            }
        }
        (all, from_leaders)
    }

    /// The covariance of `entry`'s strength with every entry's.
    fn covariances(&self, factors: &Factors<Dual>, entry: usize) -> Vec<f64> {
        let mut column = vec![Dual::default(); self.parameters.len()];
        column[self.places[entry]].value = 1.0;
        factors.solve(&mut column);
        self.places.iter().map(|&place| -column[place].slope).collect()
    }

    /// Builds H + t(B + λI) in dual numbers: H is the value, and B + λI is the slope.
    fn sandwich(&self) -> Envelope<Dual> {
        let (mut matrix, prior) = (Envelope::zeros(&self.firsts), Dual { value: self.prior, slope: self.prior });
        (0..self.parameters.len()).for_each(|place| matrix.add(place, place, prior));
        for played in self.terms {
            let expected = self.expected(played);
            let information = played.weight * expected * (1.0 - expected);
            let spread = played.variance(expected, &self.voter_effects);
            self.add_square(&mut matrix, played, |it| Dual { value: it * information, slope: it * spread });
        }
        matrix
    }

    /// Visits the index and the coefficient of each parameter in a match's log-odds.
    #[inline(always)]
    fn each_factor(&self, played: &Term, mut visit: impl FnMut(usize, f64)) {
        visit(self.places[played.left], 1.0);
        visit(self.places[played.right], -1.0);
        if played.style != Contrast::default() {
            played.style.iter().zip(self.places.len()..).for_each(|(&factor, place)| visit(place, factor.into()));
        }
    }

    fn log_odds(&self, played: &Term, parameters: &[f64]) -> f64 {
        let mut sum = 0.0;
        self.each_factor(played, |place, factor| sum += factor * parameters[place]);
        sum
    }

    fn expected(&self, played: &Term) -> f64 {
        1.0 / (1.0 + (-self.log_odds(played, &self.parameters)).exp())
    }

    /// Adds the outer product xxᵀ of a match's coefficients, with `weigh` applied to each cell.
    fn add_square<T: Number>(&self, matrix: &mut Envelope<T>, played: &Term, weigh: impl Fn(f64) -> T) {
        self.each_factor(played, |row, outer| {
            self.each_factor(played, |column, inner| {
                if column <= row {
                    matrix.add(row, column, weigh(outer * inner));
                }
            });
        });
    }
}
