//! Measures an artifact as it will be served: read from its files, through the engine's graphs and kernels.

use std::sync::Arc;

use gauntlet_checkpoint::quantization::round_activations;
use gauntlet_checkpoint::{AdapterWeights, Checkpoint, Coding, Divergence, Format, LayerError, Storage};
use gauntlet_cpu::{Matrix, Rows};
use gauntlet_engine::{Backend, Linear, LoadError, LoraUpdates, Output};
use gauntlet_text::Passage;
use rayon::prelude::*;

use crate::logits::{Distribution, Position};
use crate::mixture::around_expert_number;
use crate::streamed::{Call, Ending, Runner, relative_error};
use crate::texts::Text;
use crate::{Error, decisions};

/// How many rows of the head are in memory at a time.
const HEAD_SLICE: usize = 2048;
/// How many tokens each layer is compared with its source on.
const SAMPLED_TOKENS: usize = 64;
const WORST_LAYERS: usize = 5;

pub struct Measured {
    pub divergence: Option<Divergence>,
    pub perplexity: Option<f64>,
    pub notes: Vec<String>,
}

/// If there is an `adapter`, `artifact` is its base, and `source` is the two merged.
pub fn measure(
    runner: Runner<'_>,
    artifact: &Checkpoint,
    adapter: Option<&AdapterWeights>,
    source: Option<&Checkpoint>,
    gate: &Text,
) -> Result<Measured, Error> {
    let text = &gate.passages;
    let theirs = source
        .map(|source| run(runner, "measuring the source", (source, Activations::Unrounded), None, None, text))
        .transpose()?;
    let theirs = theirs.map(|pass| pass.ending);
    let compare = |activations: Activations| {
        let Pass { ending: ours, mut layers, experts, unchosen } =
            run(runner, "measuring the artifact", (artifact, activations), adapter, source, text)?;
        let theirs = theirs.as_ref().unwrap_or(&ours);
        let positions = if artifact.decision_head().is_some() {
            decisions::compare(
                &gate.passages,
                &gate.question_types,
                [(source.unwrap_or(artifact), theirs.input.values()), (artifact, ours.input.values())],
            )
        } else {
            let mut positions: Vec<_> = targets(artifact, text).into_iter().map(Position::new).collect();
            layers.extend(compare_heads(runner, theirs, &ours, &mut positions)?);
            positions
        };
        for (name, side) in [
            ("source", positions.iter().map(|at| at.source).collect::<Vec<_>>()),
            ("artifact", positions.iter().map(|at| at.artifact).collect()),
        ] {
            if !side.iter().all(|distribution| distribution.surprise().is_finite()) {
                return Err(Error::NotFinite(if source.is_some() { name } else { "model" }));
            }
        }
        Ok(Measured {
            perplexity: log_perplexity(&positions, |at| at.artifact).map(|log| rounded(log.exp())),
            divergence: source.map(|_| summarise(&positions, layers)),
            notes: Vec::from_iter((unchosen > 0 && source.is_some()).then(|| {
                format!("the gate's text never chose {unchosen} of the {experts} experts, so it did not measure them")
            })),
        })
    };
    // An artifact may be served on any device, so it is held to the one that loses most.
    let mut measured = compare(Activations::AsOnFp8Gpus)?;
    if source.is_some() && artifact.network().matrices().any(|dense| is_fp8(artifact.storage(dense))) {
        let elsewhere = compare(Activations::Unrounded)?.divergence.unwrap_or_default().mean_kl;
        measured.notes.push(format!(
            "these figures include the fp8 activations of our engine from sm_89 on. Elsewhere the mean KL is {elsewhere}"
        ));
    }
    Ok(measured)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activations {
    Unrounded,
    /// The input of each product of fp8 weights is rounded to E4M3 too, except for routed experts.
    AsOnFp8Gpus,
}

fn is_fp8(storage: Storage) -> bool {
    matches!(storage, Storage::Codes(Coding { format: Format::Fp8, .. }))
}

/// Rounds each token's row as the GPU does, with one scale for the row.
fn in_fp8(runner: Runner<'_>, input: &Rows) -> Rows {
    let (mut values, mut rows) = (input.values().to_vec(), Rows::default());
    values.par_chunks_mut(input.width()).for_each(round_activations);
    runner.cpu.upload(&values, input.width(), &mut rows);
    rows
}

/// What one pass over a model found.
struct Pass {
    ending: Ending,
    layers: Vec<LayerError>,
    experts: usize,
    /// How many of the experts no token chose.
    unchosen: usize,
}

/// Runs `model`, and compares each of its quantized layers with that of `source`.
fn run(
    runner: Runner<'_>,
    activity: &str,
    (model, activations): (&Checkpoint, Activations),
    adapter: Option<&AdapterWeights>,
    source: Option<&Checkpoint>,
    text: &[Passage],
) -> Result<Pass, Error> {
    let (cpu, source) = (runner.cpu, source.cloned().map(Arc::new));
    let packed = adapter.map(|weights| cpu.adapter(weights, model.format().is_some())).transpose();
    let adapter = adapter.zip(packed.map_err(LoadError::from)?);
    let multiply = |linear: &Linear, matrix: &Matrix, input: &Rows, mode, out: &mut Rows| match adapter
        .as_ref()
        .and_then(|(weights, packed)| Some((weights.site_of(&linear.stack[0].module)?, packed)))
    {
        Some((site, packed)) => {
            cpu.adapted_linear(input, matrix, LoraUpdates { site, runs: &[(0..input.count(), packed)] }, mode, out)
        }
        None => cpu.linear(input, matrix, mode, out),
    };
    let squared_error = |linear: &Linear, matrix: Matrix, input: &Rows| {
        let (Some(source), Some(_)) = (&source, &linear.codings) else { return Ok(None) };
        let (sample, mut found) = (sample(runner, input), Rows::default());
        multiply(linear, &matrix, &sample, Output::Replace, &mut found);
        drop(matrix);
        let exact = Linear { checkpoint: source.clone(), codings: None, ..linear.clone() };
        let exact = runner.apply(exact.weights()?, &sample);
        Ok::<_, Error>(Some(relative_error(&found, &exact, &exact)))
    };
    let (mut layers, mut experts, mut unchosen) = (Vec::new(), 0, 0);
    let ending = runner.run(activity, model, text, |call| {
        match call {
            Call::Linear { linear, input: [input], mode, out: [out] } => {
                let (matrix, storage) = (cpu.pack(linear.weights()?), model.storage(&linear.stack[0]));
                let rounded =
                    (activations == Activations::AsOnFp8Gpus && is_fp8(storage)).then(|| in_fp8(runner, input));
                multiply(linear, &matrix, rounded.as_ref().unwrap_or(input), mode, out);
                layers.extend(squared_error(linear, matrix, input)?.map(|error| layer_error(linear, error)));
            }
            Call::Mixture { mixture, input, out: [out] } => {
                // Each projection has one error for all the experts, in which an expert counts by its tokens.
                let (mut errors, assignments) = ([None; 2], mixture.assignments.tokens.len() as f64);
                let mut apply = |side: usize, linear: &Linear, input: &Rows| {
                    let matrix = cpu.pack(linear.weights()?);
                    let result = runner.multiply(&matrix, input);
                    if let Some(error) = squared_error(linear, matrix, input)? {
                        *errors[side].get_or_insert(0.0) += error * input.count() as f64 / assignments;
                    }
                    Ok::<_, Error>(result)
                };
                let [update] = mixture.mix(input, |[up, down], input| {
                    let activated = apply(0, up, input)?;
                    Ok([apply(1, down, &activated)?])
                })?;
                mixture.add(&update, out);
                let first = [&mixture.experts.up[0], &mixture.experts.down[0]];
                layers.extend(first.into_iter().zip(errors).filter_map(|(it, error)| Some(layer_error(it, error?))));
                experts += mixture.loads().count();
                unchosen += mixture.loads().filter(|(_, tokens)| *tokens == 0).count();
            }
        }
        Ok(())
    })?;
    Ok(Pass { ending, layers, experts, unchosen })
}

/// For each row that the head reads, the token that follows.
fn targets(checkpoint: &Checkpoint, text: &[Passage]) -> Vec<Option<usize>> {
    if checkpoint.architecture().classes.is_some() {
        return vec![None; text.len()];
    }
    text.iter()
        .flat_map(|passage| passage.tokens[1..].iter().map(|&token| Some(token as usize)).chain([None]))
        .collect()
}

fn sample(runner: Runner<'_>, input: &Rows) -> Rows {
    let rows: Vec<_> = (0..input.count() as u32).rev().step_by(input.count().div_ceil(SAMPLED_TOKENS)).collect();
    let mut sample = Rows::default();
    runner.cpu.gather(input, &rows, &mut sample);
    sample
}

/// A stack is named as `model.layers.0.mlp.gate_proj+up_proj`, with `*` in place of an expert's number.
fn layer_error(linear: &Linear, squared_error: f64) -> LayerError {
    let first = &linear.stack[0].module;
    let first = around_expert_number(first).map_or(first.clone(), |(experts, matrix)| format!("{experts}.*.{matrix}"));
    let others = linear.stack[1..].iter().filter_map(|dense| dense.module.rsplit('.').next());
    let name = [first.as_str()].into_iter().chain(others).collect::<Vec<_>>().join("+");
    LayerError { name, error: rounded(squared_error.sqrt()) }
}

/// Fills `positions`. If the head is quantized, returns its error in the worst slice.
fn compare_heads(
    runner: Runner<'_>,
    theirs: &Ending,
    ours: &Ending,
    positions: &mut [Position],
) -> Result<Option<LayerError>, Error> {
    let (ids, sample) = (Vec::from_iter(0..ours.head.stack[0].rows as u32), sample(runner, &ours.input));
    let mut errors = Vec::new();
    for slice in ids.chunks(HEAD_SLICE) {
        (runner.progress)("comparing", slice[0] as usize, ids.len())?;
        let logits = |ending: &Ending| {
            let matrix = runner.cpu.pack(ending.head.rows(slice)?);
            Ok::<_, Error>([&ending.input, &sample].map(|input| {
                let mut out = Rows::default();
                runner.cpu.linear(input, &matrix, Output::Replace, &mut out);
                out
            }))
        };
        let ([source, exact], [artifact, found]) = (logits(theirs)?, logits(ours)?);
        positions
            .par_iter_mut()
            .enumerate()
            .for_each(|(row, at)| at.add(slice[0] as usize, source.row(row), artifact.row(row)));
        errors.extend(
            ours.head.codings.as_ref().map(|_| layer_error(&ours.head, relative_error(&found, &exact, &exact))),
        );
    }
    if ids.len() == 1 {
        // A single logit is the log-odds against a second of zero.
        positions.iter_mut().for_each(|at| at.add(1, &[0.0], &[0.0]));
    }
    Ok(errors.into_iter().max_by(|a, b| a.error.total_cmp(&b.error)))
}

fn log_perplexity(positions: &[Position], side: impl Fn(&Position) -> Distribution) -> Option<f64> {
    let surprises: Vec<_> = positions.iter().filter(|at| at.target.is_some()).map(|at| side(at).surprise()).collect();
    (!surprises.is_empty()).then(|| surprises.iter().sum::<f64>() / surprises.len() as f64)
}

fn summarise(positions: &[Position], mut layers: Vec<LayerError>) -> Divergence {
    let (divergences, count): (Vec<_>, _) =
        (positions.iter().map(|at| at.divergence().max(0.0)).collect(), positions.len() as f64);
    layers.sort_by(|a, b| b.error.total_cmp(&a.error));
    layers.truncate(WORST_LAYERS);
    let perplexities = log_perplexity(positions, |at| at.artifact).zip(log_perplexity(positions, |at| at.source));
    Divergence {
        mean_kl: rounded(divergences.iter().sum::<f64>() / count),
        p99_kl: rounded(gauntlet_stats::percentile(&divergences, 99).unwrap_or_default()),
        top1_agreement: rounded(
            positions.iter().filter(|at| at.source.likeliest == at.artifact.likeliest).count() as f64 / count,
        ),
        perplexity_change: perplexities.map(|(ours, theirs)| rounded((ours - theirs).exp_m1())),
        worst_layers: layers,
    }
}

/// Rounds to four digits, so that reports do not depend on the system's `exp`. Infinity is capped, because JSON cannot
/// hold it.
pub fn rounded(value: f64) -> f64 {
    format!("{:.3e}", value.min(1e99)).parse().expect("a float was written")
}
