//! Rotary position embeddings (RoPE), and their scaling to longer contexts. Each kind of scaling divides some
//! frequencies by `factor`, keeps others, and blends those in between.

use std::f32::consts::TAU;

use super::ConfigFields;
use crate::{Error, Rope};

pub const TRAINED_CONTEXT: &str = "original_max_position_embeddings";
const ROTATED_SHARE: &str = "partial_rotary_factor";

/// A RoPE, and the context length, which YaRN may raise above the one in the config.
pub type RopeAndContext = (Rope, usize);

/// Reads a RoPE that turns the whole head.
pub fn parse(config: ConfigFields<'_>, head_size: usize, context: usize) -> Result<RopeAndContext, Error> {
    for fields in [Some(config), config.child("rope_scaling")?, config.child("rope_parameters")?].into_iter().flatten()
    {
        fields.only(ROTATED_SHARE, 1.0)?;
    }
    config.multiple("head_dim", head_size, 2)?;
    of_width(config, head_size, context)
}

/// Reads a RoPE that turns only the start of each head.
pub fn partial(config: ConfigFields<'_>, head_size: usize, context: usize) -> Result<RopeAndContext, Error> {
    let usual = config.positive(ROTATED_SHARE, Some(1.0))?;
    let share = fields_of(config)?.map_or(Ok(usual), |fields| fields.positive(ROTATED_SHARE, Some(usual)))?;
    let width = (head_size as f32 * share) as usize;
    if !(2..=head_size).contains(&width) || !width.is_multiple_of(2) {
        let problem = format!(" must give an even number of a head's {head_size} dimensions, not {width}");
        return Err(config.invalid(ROTATED_SHARE, problem));
    }
    of_width(config, width, context)
}

/// Reads the RoPE of one kind of layer, in a model that has one for each kind. `transformers` 4 kept its theta in
/// `theta_field`, and scaled only full attention.
pub fn of_layer_kind(
    config: ConfigFields<'_>,
    kind: &'static str,
    theta_field: &str,
    default_theta: f32,
    head_size: usize,
    context: usize,
) -> Result<RopeAndContext, Error> {
    config.multiple("head_dim", head_size, 2)?;
    let kinds = config.child("rope_parameters")?;
    if let Some(kinds) = kinds.filter(|kinds| kinds.has("rope_type") || kinds.has("rope_theta")) {
        return Err(kinds.invalid(kind, " is missing: this family has a RoPE for each kind of layer"));
    }
    let own = kinds.map(|kinds| kinds.child(kind)).transpose()?.flatten();
    let scaling = config.child("rope_scaling")?.filter(|_| kind == "full_attention");
    let mut theta = config.positive(theta_field, Some(default_theta))?;
    for fields in own.into_iter().chain(scaling) {
        fields.only(ROTATED_SHARE, 1.0)?;
        theta = fields.positive("rope_theta", Some(theta))?;
    }
    scaled(scaling.or(own), theta, head_size, context)
}

/// The object that holds the RoPE's parameters, under the name that either version of `transformers` gives it.
pub fn fields_of(config: ConfigFields<'_>) -> Result<Option<ConfigFields<'_>>, Error> {
    Ok(config.child("rope_scaling")?.or(config.child("rope_parameters")?))
}

fn of_width(config: ConfigFields<'_>, width: usize, context: usize) -> Result<RopeAndContext, Error> {
    let (usual, fields) = (config.positive("rope_theta", Some(1e4))?, fields_of(config)?);
    let theta_of = |fields: ConfigFields<'_>| fields.positive("rope_theta", Some(usual));
    let theta = fields.map_or(Ok(usual), theta_of)?;
    // In `transformers`, a hand-added `rope_scaling` replaces all of `rope_parameters`, theta included. That is rarely
    // intended, so it is refused.
    if config.child("rope_parameters")?.map(theta_of).transpose()?.is_some_and(|other| other != theta) {
        return Err(config.invalid("rope_scaling", " hides the rope_theta of rope_parameters: move its fields there"));
    }
    scaled(fields, theta, width, context)
}

fn scaled(fields: Option<ConfigFields<'_>>, theta: f32, width: usize, context: usize) -> Result<RopeAndContext, Error> {
    let frequencies = (0..width / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / width as f32)).collect();
    let mut rope = Rope { frequencies, magnitude: 1.0, query_growth: None };
    let Some(fields) = fields else { return Ok((rope, context)) };

    match fields.get::<String>("rope_type")?.or(fields.get("type")?).as_deref() {
        // Dynamic scaling changes nothing within the context that the config states.
        None | Some("default" | "dynamic") => {}
        Some("linear") => rope.slow_down(fields.positive("factor", None)?, |_, _| 1.0),
        Some("llama3") => llama3(&mut rope, fields, fields.size(TRAINED_CONTEXT, Some(context))? as f32)?,
        Some("yarn") => {
            let trained = fields.size(TRAINED_CONTEXT, Some(context))? as f32;
            let factor = fields.positive("factor", Some(context as f32 / trained))?;
            yarn(&mut rope, fields, theta, trained, factor)?;
            return Ok((rope, context.max((trained * factor).min(MAX_CONTEXT) as usize)));
        }
        Some(other) => return Err(fields.unsupported("rope_type", other, "default, dynamic, linear, llama3 or yarn")),
    }
    Ok((rope, context))
}

/// Past this, an f32 no longer tells neighbouring positions apart.
const MAX_CONTEXT: f32 = (1 << 24) as f32;

impl Rope {
    /// `share` maps a pair's index and frequency to a blend between unchanged (0) and divided by `factor` (1).
    fn slow_down(&mut self, factor: f32, share: impl Fn(f32, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair as f32, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * share + *frequency * (1.0 - share);
        }
    }
}

/// Llama 3's scaling blends by how many full rotations a pair makes over the trained context.
fn llama3(rope: &mut Rope, fields: ConfigFields<'_>, trained: f32) -> Result<(), Error> {
    let (few, many) = (fields.positive("low_freq_factor", None)?, fields.positive("high_freq_factor", None)?);
    if many <= few {
        return Err(fields.invalid("high_freq_factor", " must be above low_freq_factor"));
    }
    rope.slow_down(fields.positive("factor", None)?, |_, frequency| (many - trained * frequency / TAU) / (many - few));
    Ok(())
}

/// YaRN blends by a pair's index, and sharpens attention to make up for the longer context.
fn yarn(rope: &mut Rope, fields: ConfigFields<'_>, theta: f32, trained: f32, factor: f32) -> Result<(), Error> {
    let pairs = rope.frequencies.len() as f32;
    let pair_that_turns = |turns: f32| pairs * (trained / (turns * TAU)).ln() / theta.ln();
    let mut first = pair_that_turns(fields.positive("beta_fast", Some(32.0))?);
    let mut last = pair_that_turns(fields.positive("beta_slow", Some(1.0))?);
    if fields.flag("truncate", true)? {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    let span = if first == last { 0.001 } else { last - first };
    rope.slow_down(factor, |pair, _| (pair - first) / span);

    let sharpening = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let magnitude = match (fields.get::<f32>("mscale")?, fields.get::<f32>("mscale_all_dim")?) {
        (Some(own), Some(all)) if own != 0.0 && all != 0.0 => sharpening(own) / sharpening(all),
        _ => sharpening(1.0),
    };
    rope.magnitude = fields.positive("attention_factor", Some(magnitude))?;
    Ok(())
}
