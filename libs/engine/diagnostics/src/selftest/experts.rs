//! Checks of a mixture of experts. Both devices get the same scores, so they must choose the same experts.

use std::sync::Arc;

use anyhow::{Result, bail};
use gauntlet_checkpoint::{Dense, FeedForward, Format, Mlp, Network, Routing};
use gauntlet_engine::{Backend, ExpertLinears, Linear};
use serde_json::json;

use super::check::{Check, compare, limit};
use super::operations::{FORMATS, codings};
use crate::synthetic::{Matrices, Synthetic, random};

#[derive(Clone, Copy)]
struct Case {
    tokens: usize,
    experts: usize,
    routing: Routing,
    hidden: usize,
    width: usize,
    /// Whether the gate and the up projection are one matrix.
    is_fused: bool,
    /// Each step routes differently, and the third replays a graph.
    steps: u64,
}

impl Case {
    fn new([tokens, experts, top_k, hidden, width]: [usize; 5]) -> Self {
        let routing = Routing { top_k, renormalised: true };
        Self { tokens, experts, routing, hidden, width, is_fused: false, steps: 1 }
    }

    fn check(self, (name, format): (&str, Option<Format>)) -> Check {
        let Self { tokens, experts, routing: Routing { top_k, .. }, hidden, width, .. } = self;
        Check::new(format!("experts {name} {top_k}/{experts} {tokens}x{hidden}x{width}"), limit::EXPERTS, move |pair| {
            let up = TestExperts::new(self, width * (1 + usize::from(self.is_fused)))?;
            let down = TestExperts::new(self, width)?;
            let linears = ExpertLinears {
                routing: self.routing,
                up: up
                    .linears(format, true, |mlp| mlp.gate.iter().chain((!self.is_fused).then_some(&mlp.up)).collect()),
                down: down.linears(format, false, |mlp| vec![&mlp.down]),
            };
            compare!(pair, |ops| mix(ops.as_ref(), self, linears.clone()))
        })
    }
}

pub fn checks() -> Vec<Check> {
    let mut all = Vec::new();
    for format in FORMATS {
        // These reach each size of tile, experts with several tiles and with none, and the splitting of long rows.
        let few = Case { steps: 3, ..Case::new([3, 7, 2, 131, 37]) };
        all.push(few.check(format).quick(format.1 == Some(Format::Int4)).with_fast_path());
        all.push(Case { is_fused: true, ..Case::new([13, 4, 2, 530, 20]) }.check(format));
        all.push(Case::new([41, 3, 2, 70, 45]).check(format));
    }
    let many = Case::new([3, 1024, 35, 8, 8]);
    all.push(Case { routing: Routing { renormalised: false, ..many.routing }, ..many }.check(FORMATS[0]));
    all
}

struct TestExperts {
    mlps: Vec<Mlp>,
    files: Synthetic,
}

impl TestExperts {
    fn new(case: Case, width: usize) -> Result<Self> {
        let config = json!({
            "architectures": ["MixtralForCausalLM"], "hidden_size": case.hidden, "intermediate_size": width,
            "num_local_experts": case.experts, "num_experts_per_tok": 1, "vocab_size": 1, "num_hidden_layers": 1,
            "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2,
        });
        let files = Synthetic::new(&config, Matrices::Random)?;
        let Network::Decoder(decoder) = files.checkpoint.network() else { bail!("it is not a decoder") };
        let FeedForward::Experts(mixture) = &decoder.layers[0].feed_forward else { bail!("it has no experts") };
        Ok(Self { mlps: mixture.experts.clone(), files })
    }

    fn linears(&self, format: Option<Format>, gated: bool, stack: impl Fn(&Mlp) -> Vec<&Dense>) -> Vec<Linear> {
        let checkpoint = Arc::new(self.files.checkpoint.clone());
        let linear = |mlp: &Mlp| {
            let stack = Vec::from_iter(stack(mlp).into_iter().cloned());
            let (codings, activation) = (codings(format, &stack), gated.then_some(mlp.activation));
            Linear { checkpoint: checkpoint.clone(), stack, codings, activation, gated }
        };
        self.mlps.iter().map(linear).collect()
    }
}

fn mix<B: Backend>(ops: &B, case: Case, linears: ExpertLinears) -> Result<Vec<f32>> {
    const FOR_NAN: f32 = 0.25;
    let (experts, size, mut all) = (ops.experts(linears)?, case.tokens * case.hidden, Vec::new());
    let [mut input, mut scores, mut out]: [B::Rows; 3] = Default::default();
    for step in 0..case.steps {
        // Whole numbers give ties. The second token has a score that is not finite, so its result must be NaN.
        let mut values = Vec::from_iter(random(step, case.tokens * case.experts, 4.0).into_iter().map(f32::round));
        values[case.experts] = f32::NEG_INFINITY;
        ops.upload(&values, case.experts, &mut scores);
        ops.upload(&random(step + 10, size, 2.0), case.hidden, &mut input);
        ops.upload(&random(step + 20, size, 0.1), case.hidden, &mut out);
        ops.mix_experts(&input, &scores, &experts, &mut out);
        all.extend(ops.download(&mut out)?.iter().map(|&value| if value.is_nan() { FOR_NAN } else { value }));
    }
    Ok(all)
}
