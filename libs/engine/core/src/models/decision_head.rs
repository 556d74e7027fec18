//! A decision model's head. It is small beside the backbone, so the host computes it, always in f32.
//!
//! With `o` and `q` the layer norms of the states at an option's last token and at the prompt's, the option's logit is
//! `(K o · Q q) / √d + w · gelu(A o + B q + b)`.

use gauntlet_checkpoint::{DecisionHead, HeadSide, QuestionType};

use super::head::dot;

/// PyTorch's default, which the package does not state.
const NORM_EPSILON: f32 = 1e-5;

/// Returns each option's calibrated logit. `states` has a row for each option, and then the row of the query.
pub fn option_logits(head: &DecisionHead, kind: QuestionType, states: &[f32]) -> Vec<f32> {
    let (options, query) = states.split_at(states.len() - head.width);
    let ([query, query_mlp], scale) = (project(&head.query, query), (head.mlp_bias.len() as f32).sqrt().recip());
    let logit = |state| {
        let [key, option_mlp] = project(&head.option, state);
        let inputs = option_mlp.iter().zip(&query_mlp).zip(&head.mlp_bias);
        let hidden = Vec::from_iter(inputs.map(|((option, query), bias)| gelu(option + query + bias)));
        dot(&key, &query) * scale + dot(&hidden, &head.mlp_output)
    };
    let mut logits = Vec::from_iter(options.chunks(head.width).map(logit));
    head.settings.calibrate(kind, &mut logits);
    logits
}

fn project(side: &HeadSide, state: &[f32]) -> [Vec<f32>; 2] {
    let mean = state.iter().sum::<f32>() / state.len() as f32;
    let centred = Vec::from_iter(state.iter().map(|value| value - mean));
    let scale = (dot(&centred, &centred) / state.len() as f32 + NORM_EPSILON).sqrt().recip();
    let parameters = side.norm_weight.iter().zip(&side.norm_bias);
    let normed =
        Vec::from_iter(centred.iter().zip(parameters).map(|(value, (weight, bias))| value * scale * weight + bias));
    [&side.product, &side.mlp].map(|matrix| matrix.chunks(state.len()).map(|row| dot(row, &normed)).collect())
}

fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2))
}
