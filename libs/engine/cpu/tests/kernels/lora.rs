use gauntlet_checkpoint::{Activation, AdapterWeights, Factors, StackUpdate};
use gauntlet_engine::{Backend, LinearWeights, LoraUpdates, Output, WeightParts};

use crate::{check, int8, random, rows};

const COLUMNS: usize = 37;
/// No matrix of the stack ends where a panel does.
const PARTS: [usize; 3] = [45, 21, 66];
const ROWS: usize = 132;

/// A rank of 0 leaves a matrix unchanged.
fn update(seed: u64, ranks: [usize; 3], gated: bool) -> StackUpdate {
    let factors = (0..3).filter(|&part| ranks[part] > 0).map(|part| Factors {
        first_row: PARTS[..part].iter().sum(),
        rank: ranks[part],
        scale: 0.5 + part as f32,
        a: random(seed + part as u64, ranks[part] * COLUMNS, 0.3),
        b: random(seed + 5 + part as u64, ranks[part] * PARTS[part], 0.3),
    });
    StackUpdate { module: String::new(), rows: ROWS, columns: COLUMNS, gated, factors: factors.collect() }
}

fn change(update: &StackUpdate, row: usize, column: usize) -> f64 {
    let of = |Factors { first_row, rank, scale, a, b }: &Factors| {
        let shares = b.chunks(*rank).nth(row.checked_sub(*first_row)?)?;
        Some(shares.iter().zip(a.chunks(COLUMNS)).map(|(share, a)| f64::from(scale * share * a[column])).sum::<f64>())
    };
    update.factors.iter().filter_map(of).sum()
}

#[test]
fn each_row_gets_its_own_adapters_update_before_the_gate() {
    let weights = random(1, ROWS * COLUMNS, 0.3);
    let base = int8(&weights, COLUMNS);
    for (count, gated, narrow) in [(5, false, false), (5, true, true), (150, true, false), (150, false, true)] {
        let adapters = [(10, [16, 0, 7]), (20, [1, 33, 2])]
            .map(|(seed, ranks)| AdapterWeights { sites: vec![None, Some(update(seed, ranks, gated))] });
        let (input, runs) = (random(2, count * COLUMNS, 1.0), [(0..1, 1), (2..count - 1, 0), (count - 1..count, 1)]);
        let sum = |token: usize, row: usize| {
            let own =
                runs.iter().find(|(run, _)| run.contains(&token)).and_then(|run| adapters[run.1].sites[1].as_ref());
            let weight = |column| f64::from(base.weight(row, column)) + own.map_or(0.0, |it| change(it, row, column));
            (0..COLUMNS).map(|column| weight(column) * f64::from(input[token * COLUMNS + column])).sum::<f64>()
        };
        let outputs = if gated { ROWS / 2 } else { ROWS };
        let expected = (0..count * outputs).map(|at| match (at / outputs, at % outputs) {
            (token, row) if gated => sum(token, row).max(0.0) * sum(token, outputs + row),
            (token, row) => sum(token, row),
        });
        check(expected, if narrow { 0.04 } else { 3e-3 }, |cpu, out| {
            let parts = WeightParts::Quantized(vec![int8(&weights, COLUMNS)]);
            let matrix =
                cpu.pack(LinearWeights { activation: gated.then_some(Activation::Relu), gated, ..parts.into() });
            let packed = adapters.each_ref().map(|weights| cpu.adapter(weights, narrow).unwrap());
            let runs = &runs.clone().map(|(run, adapter)| (run, &packed[adapter]));
            cpu.adapted_linear(&rows(&input, COLUMNS), &matrix, LoraUpdates { site: 1, runs }, Output::Replace, out);
        });
    }
}
