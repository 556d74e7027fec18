//! Checks of Gated DeltaNet, through steps whose runs start, continue and fork their states.

use std::ops::Range;

use anyhow::Result;
use gauntlet_checkpoint::{DeltaNetShape, StateGroup};
use gauntlet_engine::{Backend, DeltaNetInputs, DeltaNetWeights, NormWeights, StateId, StateRun};

use super::check::{Check, compare, limit};
use super::operations::{random_rows, rows};
use crate::synthetic::random;

/// Key heads, value heads, their sizes, and taps. The first is a quick check, and together they reach every kernel.
const SHAPES: [[usize; 5]; 4] = [[1, 1, 128, 40, 4], [2, 4, 6, 34, 8], [3, 3, 17, 5, 1], [1, 1, 255, 256, 2]];

pub fn checks() -> Vec<Check> {
    let check = |sizes @ [key_heads, value_heads, key_size, value_size, taps]: [usize; 5]| {
        let shape = DeltaNetShape { key_heads, value_heads, key_size, value_size, taps };
        let name = format!("delta net {key_heads}x{key_size} {value_heads}x{value_size}, {taps} taps");
        Check::new(name, limit::FLOATS, move |pair| compare!(pair, |ops| delta_net(ops.as_ref(), shape)))
            .quick(sizes == SHAPES[0])
    };
    SHAPES.map(check).into()
}

/// Each step's runs. The last three decode, in an order that changes while a graph replays.
fn steps() -> Vec<Vec<StateRun>> {
    let run = |rows: Range<usize>, from: Option<StateId>, to: StateId| StateRun { rows, from, to };
    let decode = |slots: [StateId; 3]| (0..).zip(slots).map(|(row, it)| run(row..row + 1, Some(it), it)).collect();
    vec![
        vec![run(0..7, None, 2), run(7..9, None, 4), run(9..10, None, 5)],
        vec![
            // One chain leaves a snapshot on its way, one forks from the same state, and one overwrites an old state.
            run(0..2, Some(2), 0),
            run(2..21, Some(0), 1),
            run(21..22, Some(2), 3),
            run(22..25, None, 4),
            // This one writes the slot that it started from before it ends.
            run(25..26, Some(5), 5),
            run(26..27, Some(5), 6),
        ],
        decode([0, 1, 2]),
        decode([6, 3, 4]),
        decode([5, 0, 6]),
    ]
}

fn delta_net<B: Backend>(ops: &B, shape: DeltaNetShape) -> Result<Vec<f32>> {
    let factors = (0..shape.value_heads).map(|head| -0.05 * 8_f32.powi(head as i32));
    let weights = DeltaNetWeights {
        shape,
        convolution: random_rows(ops, 1, shape.taps, shape.channels()),
        decay: rows(ops, &Vec::from_iter(factors.chain(random(2, shape.value_heads, 1.0))), shape.value_heads),
        norm: NormWeights { weight: random_rows(ops, 3, 1, shape.value_size), bias: None, epsilon: 0.01 },
    };
    let (mut states, mut all) = (ops.states(StateGroup { shape, layers: 2 }, 7)?, Vec::new());
    let [mut projected, mut rates, mut out]: [B::Rows; 3] = Default::default();
    for (seed, runs) in (4..).zip(steps()) {
        let count = runs.iter().map(|run| run.rows.len()).sum::<usize>();
        for (rows, width) in
            [(&mut projected, shape.channels() + shape.value_width()), (&mut rates, 2 * shape.value_heads)]
        {
            ops.upload(&random(seed, count * width, 2.0), width, rows);
        }
        let inputs = DeltaNetInputs { projected: &projected, rates: &rates, runs: &runs };
        ops.delta_net(&mut states, 1, &weights, inputs, &mut out);
        all.extend(ops.download(&mut out)?);
    }
    Ok(all)
}
