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
        module: String::new(),
        first_row: PARTS[..part].iter().sum(),
        rank: ranks[part],
        scales: vec![0.5 + part as f32; ranks[part]],
        a: random(seed + part as u64, ranks[part] * COLUMNS, 0.3),
        b: random(seed + 5 + part as u64, ranks[part] * PARTS[part], 0.3),
    });
    StackUpdate { module: String::new(), rows: ROWS, columns: COLUMNS, gated, factors: factors.collect() }
}

fn change(update: &StackUpdate, row: usize, column: usize) -> f64 {
    let of = |Factors { first_row, rank, scales, a, b, .. }: &Factors| {
        let shares = b.chunks(*rank).nth(row.checked_sub(*first_row)?)?;
        let terms = shares.iter().zip(scales).zip(a.chunks(COLUMNS));
        Some(terms.map(|((share, scale), a)| f64::from(scale * share * a[column])).sum::<f64>())
    };
    update.factors.iter().filter_map(of).sum()
}

#[test]
fn rounding_the_factors_to_int8_moves_an_update_by_under_a_hundredth_and_keeps_zero() {
    let mut exact = update(10, [16, 0, 7], false);
    exact.factors[1].b.fill(0.0);
    let (rounded, places) = (exact.in_int8(), || (0..ROWS).flat_map(|row| (0..COLUMNS).map(move |it| (row, it))));
    let squares = |of: &dyn Fn(usize, usize) -> f64| places().map(|(row, column)| of(row, column).powi(2)).sum::<f64>();
    let error = squares(&|row, column| change(&rounded, row, column) - change(&exact, row, column));
    assert!(0.0 < error && error < 1e-4 * squares(&|row, column| change(&exact, row, column)));
    assert_eq!(rounded.factors[1].scales, [0.0; 7]);
}

#[test]
fn each_row_gets_its_own_adapters_update_before_the_gate() {
    let weights = random(1, ROWS * COLUMNS, 0.3);
    let base = int8(&weights, COLUMNS);
    for (count, gated, narrow) in [(5, false, false), (5, true, true), (150, true, false), (150, false, true)] {
        let adapters = [(10, [16, 0, 7]), (20, [1, 33, 2])]
            .map(|(seed, ranks)| AdapterWeights { sites: vec![None, Some(update(seed, ranks, gated))] });
        let (input, runs) = (random(2, count * COLUMNS, 1.0), [(0..1, 1), (2..count - 1, 0), (count - 1..count, 1)]);
        let served =
            adapters.each_ref().map(|it| it.sites[1].as_ref().map(|it| if narrow { it.in_int8() } else { it.clone() }));
        let sum = |token: usize, row: usize| {
            let own = runs.iter().find(|(run, _)| run.contains(&token)).and_then(|run| served[run.1].as_ref());
            let weight = |column| f64::from(base.weight(row, column)) + own.map_or(0.0, |it| change(it, row, column));
            (0..COLUMNS).map(|column| weight(column) * f64::from(input[token * COLUMNS + column])).sum::<f64>()
        };
        let outputs = if gated { ROWS / 2 } else { ROWS };
        let expected = (0..count * outputs).map(|at| match (at / outputs, at % outputs) {
            (token, row) if gated => sum(token, row).max(0.0) * sum(token, outputs + row),
            (token, row) => sum(token, row),
        });
        check(expected, 3e-3, |cpu, out| {
            let parts = WeightParts::Quantized(vec![int8(&weights, COLUMNS)]);
            let matrix =
                cpu.pack(LinearWeights { activation: gated.then_some(Activation::Relu), gated, ..parts.into() });
            let packed = adapters.each_ref().map(|weights| cpu.adapter(weights, narrow).unwrap());
            let runs = &runs.clone().map(|(run, adapter)| (run, &packed[adapter]));
            cpu.adapted_linear(&rows(&input, COLUMNS), &matrix, LoraUpdates { site: 1, runs }, Output::Replace, out);
        });
    }
}
