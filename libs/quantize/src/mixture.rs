//! A mixture of experts in a [streamed](crate::streamed) pass. The experts take turns, so only one is in memory.

use gauntlet_cpu::{Cpu, Rows};
use gauntlet_engine::{Assignments, Backend, ExpertLinears, Linear};

use crate::Error;
use crate::progress::Progress;

/// A layer's experts, and the tokens that the router has sent to each.
pub struct Mixture<'a> {
    pub cpu: &'a Cpu,
    pub progress: &'a Progress<'a>,
    pub experts: &'a ExpertLinears,
    pub assignments: Assignments,
}

/// An expert's up projection and its down projection.
pub type Expert<'a> = [&'a Linear; 2];

impl Mixture<'_> {
    /// Each expert, with the number of tokens that chose it.
    pub fn loads(&self) -> impl Iterator<Item = (Expert<'_>, usize)> {
        let experts = self.experts.up.iter().zip(&self.experts.down).map(|(up, down)| [up, down]);
        experts.zip(self.assignments.of_expert.iter().map(ExactSizeIterator::len))
    }

    /// Gives `apply` each expert that some token chose, with those tokens' rows of `input`. `apply` returns `M` versions
    /// of the expert's result, and for each version this returns the weighted sum over the experts.
    pub fn mix<const M: usize>(
        &self,
        input: &Rows,
        mut apply: impl FnMut(Expert<'_>, &Rows) -> Result<[Rows; M], Error>,
    ) -> Result<[Rows; M], Error> {
        let Assignments { tokens, of_expert, of_tokens } = &self.assignments;
        let (width, mut weights, mut own_input) = (input.width(), vec![0.0; tokens.len()], Rows::default());
        of_tokens.iter().for_each(|&(assignment, weight)| weights[assignment] = weight);
        let mut sums: [Vec<f32>; M] = std::array::from_fn(|_| vec![0.0; input.values().len()]);
        for ((expert, _), own) in self.loads().zip(of_expert) {
            expert.iter().try_for_each(|linear| self.progress.begin(linear))?;
            if own.is_empty() {
                continue;
            }
            self.cpu.gather(input, &tokens[own.clone()], &mut own_input);
            for (sum, results) in sums.iter_mut().zip(apply(expert, &own_input)?) {
                for (assignment, result) in own.clone().zip(results.values().chunks(width)) {
                    let row = &mut sum[tokens[assignment] as usize * width..];
                    row.iter_mut().zip(result).for_each(|(sum, value)| *sum += weights[assignment] * value);
                }
            }
        }
        Ok(sums.map(|sum| {
            let mut rows = Rows::default();
            self.cpu.upload(&sum, width, &mut rows);
            rows
        }))
    }

    /// Adds a result of [`Self::mix`] to the residual stream.
    pub fn add(&self, update: &Rows, stream: &mut Rows) {
        let sum = Vec::from_iter(stream.values().iter().zip(update.values()).map(|(value, update)| value + update));
        self.cpu.upload(&sum, update.width(), stream);
    }
}

/// Splits a module of one expert around that expert's number, as in `model.layers.0.mlp.experts` and `up_proj`.
pub fn around_expert_number(module: &str) -> Option<(&str, &str)> {
    let (expert, matrix) = module.rsplit_once('.')?;
    expert.rsplit_once('.').map(|(experts, _)| (experts, matrix)).filter(|(experts, _)| experts.ends_with(".experts"))
}
