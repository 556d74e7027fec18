//! Checks of products whose rows go through different adapters.

use anyhow::Result;
use gauntlet_checkpoint::{Activation, AdapterWeights, Factors, Format, StackUpdate};
use gauntlet_engine::{Backend, Linear, LoraUpdates, Output};

use super::check::{Check, compare, limit};
use super::operations::{FORMATS, TestLinear, random_rows};
use crate::synthetic::random;

const OUTPUTS: usize = 300;
const COLUMNS: usize = 70;

pub fn checks() -> Vec<Check> {
    let gated = FORMATS.map(|format| (format, 11, Some(Activation::Silu)));
    let cases = gated.into_iter().chain([(FORMATS[0], 131, None), (FORMATS[2], 5, None)]);
    let check = |((name, format), tokens, activation): ((&str, Option<Format>), usize, Option<Activation>)| {
        let check = Check::new(format!("lora {name} {tokens}x{COLUMNS}x{OUTPUTS}"), limit::EXPERTS, move |pair| {
            let layer = TestLinear::new(format, OUTPUTS, COLUMNS, activation)?;
            compare!(pair, |ops| mixed(ops.as_ref(), &layer.linear, tokens))
        });
        check.quick(tokens == 5).with_fast_path().in_fp8(format == Some(Format::Fp8))
    };
    cases.map(check).collect()
}

/// An adapter of one site, with a rank for each matrix of the stack. A rank of 0 leaves a matrix unchanged.
fn adapter(linear: &Linear, seed: u64, ranks: [usize; 2]) -> AdapterWeights {
    let factors = (0..linear.stack.len()).filter(|&part| ranks[part] > 0).map(|part| Factors {
        module: String::new(),
        first_row: part * OUTPUTS,
        rank: ranks[part],
        scales: vec![0.5 + part as f32; ranks[part]],
        a: random(seed + part as u64, ranks[part] * COLUMNS, 0.2),
        b: random(seed + 2 + part as u64, ranks[part] * OUTPUTS, 0.2),
    });
    let (rows, gated, factors) = (linear.stack.len() * OUTPUTS, linear.gated, factors.collect());
    let update = StackUpdate { module: String::new(), rows, columns: COLUMNS, gated, factors };
    AdapterWeights { sites: vec![None, Some(update)] }
}

/// Each step moves the adapters to other rows, and the third replays a graph.
fn mixed<B: Backend>(ops: &B, linear: &Linear, tokens: usize) -> Result<Vec<f32>> {
    let first = ops.adapter(&adapter(linear, 1, [3, 17]), true)?;
    let second = ops.adapter(&adapter(linear, 7, [9, 0]), true)?;
    let (matrix, input) = (ops.matrix(linear.clone())?, random_rows(ops, 1, tokens, COLUMNS));
    let (mut out, mut all) = (B::Rows::default(), Vec::new());
    for step in 0..3 {
        let runs = &[(step..step + 1, &first), (step + 2..tokens, &second)];
        ops.adapted_linear(&input, &matrix, LoraUpdates { site: 1, runs }, Output::Replace, &mut out);
        all.extend(ops.download(&mut out)?);
    }
    Ok(all)
}
