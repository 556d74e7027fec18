//! Quantizes each int4 matrix for the inputs that it will really get, which come from the already quantized layers
//! before it.

use std::collections::BTreeSet;

use gauntlet_checkpoint::Checkpoint;
use gauntlet_cpu::Rows;
use gauntlet_engine::{Backend, Linear, LinearWeights, WeightParts};
use gauntlet_text::Passage;

use crate::Error;
use crate::compensate::compensate;
use crate::hessian::{Factor, Hessian};
use crate::mixture::Mixture;
use crate::plan::{Plan, note};
use crate::streamed::{Call, Runner};
use crate::writer::ArtifactWriter;

pub struct Calibrated {
    /// The modules that calibration has written to the artifact.
    pub written: BTreeSet<String>,
    pub notes: Vec<String>,
}

struct Calibrator<'a> {
    runner: Runner<'a>,
    plan: &'a Plan,
    writer: &'a ArtifactWriter,
    written: BTreeSet<String>,
    /// The modules that had no usable inputs.
    rounded: Vec<String>,
    experts: ExpertCounts,
}

/// Counts the experts that have int4 matrices.
#[derive(Default)]
struct ExpertCounts {
    all: usize,
    /// These saw fewer tokens than their prior counts for.
    rare: usize,
    unchosen: usize,
}

pub fn calibrate(
    runner: Runner<'_>,
    source: &Checkpoint,
    plan: &Plan,
    text: &[Passage],
    writer: &ArtifactWriter,
) -> Result<Calibrated, Error> {
    let (cpu, written, experts) = (runner.cpu, BTreeSet::new(), ExpertCounts::default());
    let mut calibrator = Calibrator { runner, plan, writer, written, rounded: Vec::new(), experts };
    runner.run("calibrating", source, text, |call| match call {
        Call::Linear { linear, input: [input], mode, out: [out] } => {
            let weights = calibrator.quantize(linear, input.values(), |hessian| hessian)?;
            cpu.linear(input, &cpu.pack(weights), mode, out);
            Ok(())
        }
        Call::Mixture { mixture, input, out: [out] } => calibrator.quantize_experts(&mixture, input, out),
    })?;

    let Calibrator { written, rounded, experts: ExpertCounts { all, rare, unchosen }, .. } = calibrator;
    let notes = [
        (!rounded.is_empty()).then(|| note(&rounded, "calibration gave no usable inputs, so it was only rounded")),
        (rare > 0).then(|| {
            format!(
                "{rare} of {all} experts saw fewer calibration tokens than they have inputs, and {unchosen} saw none: \
                 their statistics were shrunk towards their layer's and towards plain rounding"
            )
        }),
    ];
    Ok(Calibrated { written, notes: notes.into_iter().flatten().collect() })
}

impl Calibrator<'_> {
    /// Returns the layer's weights as planned. If they are int4, this fits them to `input` and writes them.
    fn quantize(
        &mut self,
        linear: &Linear,
        input: &[f32],
        adjust: impl FnOnce(Hessian) -> Hessian,
    ) -> Result<LinearWeights, Error> {
        let mut weights = Linear { codings: self.plan.of(&linear.stack), ..linear.clone() }.weights()?;
        if let WeightParts::Quantized(parts) = &mut weights.parts
            && self.plan.is_int4(&linear.stack[0])
        {
            let kernels = self.runner.cpu.kernels();
            let hessian = adjust(Hessian::of_inputs(kernels, input, linear.stack[0].columns));
            let factor = Factor::of(kernels, &hessian, parts[0].coding.group);
            drop(hessian);
            for (dense, part) in linear.stack.iter().zip(parts) {
                let matrix = linear.checkpoint.matrix(dense)?;
                match &factor {
                    Some(factor) => {
                        *part =
                            compensate(kernels, factor, part.coding, part.rows, |row, out| matrix.read_row(row, out))
                    }
                    None => self.rounded.push(dense.module.clone()),
                }
                self.writer.put(dense, 0, part)?;
                self.written.insert(dense.module.clone());
            }
        }
        Ok(weights)
    }

    fn quantize_experts(&mut self, mixture: &Mixture<'_>, input: &Rows, out: &mut Rows) -> Result<(), Error> {
        let (runner, experts) = (self.runner, mixture.experts);
        let [narrow_up, narrow_down] = [&experts.up, &experts.down].map(|all| self.plan.is_int4(&all[0].stack[0]));
        let layer = narrow_up.then(|| Hessian::of_inputs(runner.cpu.kernels(), input.values(), input.width()));
        let [towards_layer, towards_uniform] =
            [layer.as_ref(), None].map(|prior| move |hessian: Hessian| hessian.shrunk(prior));
        let [update] = mixture.mix(input, |[up, down], input| {
            let activated = runner.apply(self.quantize(up, input.values(), towards_layer)?, input);
            Ok([runner.apply(self.quantize(down, activated.values(), towards_uniform)?, &activated)])
        })?;
        mixture.add(&update, out);

        for ([up, down], tokens) in mixture.loads().filter(|_| narrow_up || narrow_down) {
            self.experts.all += 1;
            self.experts.rare += usize::from(tokens < input.width());
            if tokens == 0 {
                self.experts.unchosen += 1;
                self.quantize(up, &[], towards_layer)?;
                self.quantize(down, &[], towards_uniform)?;
            }
        }
        Ok(())
    }
}
