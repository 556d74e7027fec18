//! A mixture's experts as they are stored, and routing for the back ends that do it on the host.

use std::ops::Range;

use gauntlet_checkpoint::Routing;

use crate::Linear;

/// All of `up` have one shape and one quantized format, and so have all of `down`.
#[derive(Clone)]
pub struct ExpertLinears {
    pub routing: Routing,
    /// Each expert's up projection, fused with its gate and its activation.
    pub up: Vec<Linear>,
    pub down: Vec<Linear>,
}

/// Which tokens go to which experts. An assignment is one token at one expert, and they are numbered by expert.
pub struct Assignments {
    /// The token of each assignment.
    pub tokens: Vec<u32>,
    /// Each expert's assignments.
    pub of_expert: Vec<Range<usize>>,
    /// For each token in turn, its `top_k` assignments with their weights, the highest score first.
    pub of_tokens: Vec<(usize, f32)>,
}

impl Assignments {
    /// `scores` has a row of the router's outputs for each token. Of equal scores, the earlier expert's wins. A score
    /// that is not finite makes the token's weights NaN.
    pub fn route(scores: &[f32], experts: usize, Routing { top_k, renormalised }: Routing) -> Self {
        let (mut choices, mut order) = (Vec::with_capacity(scores.len() / experts * top_k), Vec::new());
        let mut of_expert = vec![0..0; experts];
        for scores in scores.chunks(experts) {
            let highest_first = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
            order.clear();
            order.extend(0..experts);
            order.select_nth_unstable_by(top_k - 1, highest_first);
            order[..top_k].sort_unstable_by(highest_first);
            let (chosen, weight) = (&order[..top_k], |expert: usize| (scores[expert] - scores[order[0]]).exp());
            let total: f32 = match (scores.iter().all(|score| score.is_finite()), renormalised) {
                (false, _) => f32::NAN,
                (true, true) => chosen.iter().copied().map(weight).sum(),
                (true, false) => (0..experts).map(weight).sum(),
            };
            chosen.iter().for_each(|&expert| of_expert[expert].end += 1);
            choices.extend(chosen.iter().map(|&expert| (expert, weight(expert) / total)));
        }

        // This is a counting sort. Each range starts empty at its place, and grows as it is filled.
        let mut start = 0;
        for range in &mut of_expert {
            (*range, start) = (start..start, start + range.end);
        }
        let mut tokens = vec![0; choices.len()];
        for (index, (choice, _)) in choices.iter_mut().enumerate() {
            let range = &mut of_expert[*choice];
            (tokens[range.end], *choice) = ((index / top_k) as u32, range.end);
            range.end += 1;
        }
        Self { tokens, of_expert, of_tokens: choices }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_sorted_by_expert_and_weighted_by_either_softmax() {
        let scores = [1.0, 6.0, 1.0, 2.0, 4.0, 1.0, 1.0, 4.0].map(f32::ln);
        for (renormalised, weights) in [(true, [0.75, 0.25, 0.5, 0.5]), (false, [0.6, 0.2, 0.4, 0.4])] {
            let routed = Assignments::route(&scores, 4, Routing { top_k: 2, renormalised });
            assert_eq!((routed.tokens, routed.of_expert), (vec![1, 0, 0, 1], vec![0..1, 1..2, 2..2, 2..4]));
            for ((found, weight), (assignment, expected)) in
                routed.of_tokens.into_iter().zip([1, 2, 0, 3].into_iter().zip(weights))
            {
                assert!(found == assignment && (weight - expected).abs() < 1e-6);
            }
        }
    }

    #[test]
    fn a_score_that_is_not_finite_reaches_the_weights_even_if_it_is_not_chosen() {
        let routed = Assignments::route(&[1.0, -f32::NAN, 1.0, 0.0], 2, Routing { top_k: 1, renormalised: true });
        assert!(routed.of_tokens[0].1.is_nan() && routed.of_tokens[1].1 == 1.0);
    }
}
