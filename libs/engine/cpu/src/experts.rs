//! A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once in a step, and only
//! if some token chose it.

use std::cell::RefCell;

use gauntlet_checkpoint::Routing;
use gauntlet_engine::{Assignments, ExpertLinears, Linear, LoadError, Output};

use crate::linear::{Input, apply_grouped};
use crate::simd::{LANES, Simd, dispatch};
use crate::{Cpu, Matrix, Rows};

pub struct Experts {
    routing: Routing,
    up: Vec<Matrix>,
    down: Vec<Matrix>,
}

impl Experts {
    pub(crate) fn pack(cpu: &Cpu, ExpertLinears { routing, up, down }: ExpertLinears) -> Result<Self, LoadError> {
        let pack = |linears: Vec<Linear>| -> Result<_, LoadError> {
            linears.iter().map(|linear| Ok(cpu.pack(linear.weights()?))).collect()
        };
        Ok(Self { routing, up: pack(up)?, down: pack(down)? })
    }

    pub(crate) fn mix(&self, cpu: &Cpu, input: &Rows, scores: &Rows, out: &mut Rows) {
        thread_local!(static BUFFERS: RefCell<[Rows; 2]> = RefCell::default());
        let assignments = Assignments::route(scores.values(), self.up.len(), self.routing);
        let rows = || assignments.of_expert.iter().cloned();
        BUFFERS.with_borrow_mut(|[activated, results]| {
            let input = Input { sources: Some(&assignments.tokens), ..input.into() };
            apply_grouped(cpu, input, self.up.iter().zip(rows()), Output::Replace, activated);
            apply_grouped(cpu, (&*activated).into(), self.down.iter().zip(rows()), Output::Replace, results);
            cpu.add_weighted(results, &assignments, out);
        });
    }
}

impl Cpu {
    /// Adds each token's experts' results to its row of `out`. `results` has one row for each assignment.
    fn add_weighted(&self, results: &Rows, assignments: &Assignments, out: &mut Rows) {
        let top_k = assignments.of_tokens.len() / out.count();
        self.each_row(out, |token, row| {
            let own = &assignments.of_tokens[token * top_k..][..top_k];
            dispatch!(self.kernels, |simd| add_weighted(simd, results, own, row));
        });
    }
}

#[inline(always)]
fn add_weighted<S: Simd>(simd: S, results: &Rows, assignments: &[(usize, f32)], out: &mut [f32]) {
    for &(assignment, weight) in assignments {
        for (out, result) in out.chunks_mut(LANES).zip(results.row(assignment).chunks(LANES)) {
            simd.write(simd.mul_add(simd.read(result), simd.splat(weight), simd.read(out)), out);
        }
    }
}
