//! Finds which matrices suffer most from 4 bits.
//!
//! Errors of different matrices are compared where they meet: in the residual stream, as a share of its length. The
//! first stream of activations is the source's. The second enters each block through rounded weights, and is reset to
//! the first after the block. A layer's experts are one block, whose update is their weighted sum.

use std::collections::BTreeMap;

use gauntlet_checkpoint::Checkpoint;
use gauntlet_cpu::{Matrix, Rows};
use gauntlet_engine::{Backend, Linear};
use gauntlet_text::Passage;

use crate::Error;
use crate::plan::Plan;
use crate::streamed::{Call, Runner, relative_error};

const PASSAGES: usize = 4;
const PASSAGE_TOKENS: usize = 256;

/// Returns the error that rounding each stack causes, keyed by the stack's first module.
pub fn survey(
    runner: Runner<'_>,
    source: &Checkpoint,
    plan: &Plan,
    text: &[Passage],
) -> Result<BTreeMap<String, f64>, Error> {
    let blocks = source.network().blocks();
    let way_in: BTreeMap<_, _> = blocks.iter().map(|[first, second]| (&second[0].module, &first[0].module)).collect();
    let start = |passage: &Passage| {
        let [tokens, segments] =
            [&passage.tokens, &passage.segments].map(|all| all[..all.len().min(PASSAGE_TOKENS)].to_vec());
        Passage { tokens, segments }
    };
    let (cpu, mut harm) = (runner.cpu, BTreeMap::new());
    let passages: Vec<_> = text.iter().take(PASSAGES).map(start).collect();
    let both_ways = |linear: &Linear| {
        let rounded = Linear { codings: plan.of(&linear.stack), ..linear.clone() };
        Ok::<_, Error>([cpu.pack(linear.weights()?), cpu.pack(rounded.weights()?)])
    };
    // These are a block's exact update, and its updates with the first stack rounded and with the second.
    let updates = |[exact, rounded]: &[Matrix; 2], clean: &Rows, rough: &Rows| {
        [(exact, clean), (exact, rough), (rounded, clean)].map(|(matrix, input)| runner.multiply(matrix, input))
    };
    runner.run("surveying", source, &passages, |call| {
        let (second, [update, by_first, by_second], [out, rough_out]) = match call {
            Call::Linear { linear, input: [clean, rough], mode, out } => {
                let matrices = both_ways(linear)?;
                cpu.linear(clean, &matrices[0], mode, &mut out[0]);
                if !way_in.contains_key(&linear.stack[0].module) {
                    cpu.linear(rough, &matrices[1], mode, &mut out[1]);
                    return Ok(());
                }
                (linear, updates(&matrices, clean, rough), out)
            }
            Call::Mixture { mixture, input, out } => {
                let mixed = mixture.mix(input, |[up, down], input| {
                    let [clean, rough] = both_ways(up)?.map(|matrix| runner.multiply(&matrix, input));
                    Ok(updates(&both_ways(down)?, &clean, &rough))
                })?;
                mixture.add(&mixed[0], &mut out[0]);
                (&mixture.experts.down[0], mixed, out)
            }
        };
        let second = &second.stack[0].module;
        harm.insert(way_in[second].clone(), relative_error(&by_first, &update, out));
        harm.insert(second.clone(), relative_error(&by_second, &update, out));
        cpu.upload(out.values(), out.width(), rough_out);
        Ok(())
    })?;
    Ok(harm)
}
