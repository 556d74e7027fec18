//! An adapter in the form that is served beside its base: low-rank factors, which a device applies to some rows of a
//! batch. Any number of such adapters can share one copy of the base's weights.

use std::collections::BTreeMap;
use std::path::Path;

use super::Adapter;
use super::saved::{AdapterPart, Saved};
use crate::lora::{LoraUpdate, LowRank};
use crate::quantization::round_group;
use crate::tensors::{Tensors, spellings};
use crate::{
    ADAPTER_WEIGHTS, Checkpoint, DecoderLayer, Dense, Error, FeedForward, Format, Header, Mixer, Network, file_names,
    unused,
};

/// Above this rank, the factors cost a large share of what the base's own matrices do.
const MAX_SHARED_RANK: usize = 256;

/// The products of a decoder's layer that a shared adapter may change.
#[derive(Clone, Copy, Debug)]
pub enum Projection {
    MixerIn,
    /// DeltaNet's small matrices.
    Rates,
    MixerOut,
    Up,
    Down,
}

impl Projection {
    const ALL: [Self; 5] = [Self::MixerIn, Self::Rates, Self::MixerOut, Self::Up, Self::Down];

    /// The index of this product of `layer` in [`AdapterWeights::sites`].
    pub fn site(self, layer: usize) -> usize {
        layer * Self::ALL.len() + self as usize
    }

    /// Returns the matrices that are stacked for this product, and whether it is gated.
    fn stack(self, layer: &DecoderLayer) -> (Vec<&Dense>, bool) {
        let mlp = match &layer.feed_forward {
            FeedForward::Mlp(mlp) => Some(mlp),
            FeedForward::Experts(mixture) => mixture.shared.as_ref().map(|shared| &shared.mlp),
        };
        let ([mixer_in, mixer_out], [up, down]) = (layer.mixer.block(), mlp.map(|it| it.block()).unwrap_or_default());
        match (self, &layer.mixer) {
            (Self::MixerIn, _) => (mixer_in, false),
            (Self::Rates, Mixer::DeltaNet(net)) => (net.rates.iter().collect(), false),
            (Self::Rates, Mixer::Attention(_)) => (Vec::new(), false),
            (Self::MixerOut, _) => (mixer_out, false),
            (Self::Up, _) => (up, mlp.is_some_and(|mlp| mlp.is_gated())),
            (Self::Down, _) => (down, false),
        }
    }
}

pub struct AdapterWeights {
    /// One for each product of each layer. It is `None` where the adapter changes nothing.
    pub sites: Vec<Option<StackUpdate>>,
}

/// What an adapter adds to one product, whose matrices are stacked as a device holds them.
#[derive(Clone)]
pub struct StackUpdate {
    /// The module of the stack's first matrix.
    pub module: String,
    pub rows: usize,
    pub columns: usize,
    /// Whether the first half of the rows are the gates of the second half.
    pub gated: bool,
    /// One for each matrix that changes, in order.
    pub factors: Vec<Factors>,
}

/// Some rows of a stack gain `b × diag(scales) × a`.
#[derive(Clone)]
pub struct Factors {
    /// The module of the matrix that they change.
    pub module: String,
    pub first_row: usize,
    pub rank: usize,
    /// One for each rank.
    pub scales: Vec<f32>,
    /// `rank` rows, each as long as the stack's.
    pub a: Vec<f32>,
    /// `rank` columns, for each of the matrix's rows.
    pub b: Vec<f32>,
}

impl StackUpdate {
    /// Rounds each row of `a` and each column of `b` to int8 codes, and folds both of their scales into the rank's.
    pub fn in_int8(&self) -> Self {
        let round = |weights: &mut dyn Iterator<Item = &mut f32>| {
            let weights = Vec::from_iter(weights);
            let (floats, mut codes) = (Vec::from_iter(weights.iter().map(|it| **it)), vec![0; weights.len()]);
            let scale = round_group(Format::Int8, &floats, &mut codes).expect("factors are finite");
            weights.into_iter().zip(codes).for_each(|(weight, code)| *weight = code.into());
            // A factor that is all zeros, as `b` is before training, would otherwise give slow subnormal products.
            if floats.iter().all(|&weight| weight == 0.0) { 0.0 } else { scale }
        };
        let mut rounded = self.clone();
        for Factors { rank, scales, a, b, .. } in &mut rounded.factors {
            for (index, (scale, row)) in scales.iter_mut().zip(a.chunks_mut(self.columns)).enumerate() {
                *scale *= round(&mut row.iter_mut()) * round(&mut b[index..].iter_mut().step_by(*rank));
            }
        }
        rounded
    }

    /// The sum of the matrices' ranks.
    pub fn rank(&self) -> usize {
        self.factors.iter().map(|factors| factors.rank).sum()
    }

    /// The rows of every `a`, end to end, each with its scale.
    pub fn a_rows(&self) -> impl Iterator<Item = (&[f32], f32)> {
        self.factors.iter().flat_map(|it| it.a.chunks(self.columns).zip(it.scales.iter().copied()))
    }

    /// For each row of the stack, the index in [`Self::a_rows`] that its row of `b` starts at, and that row. The row is
    /// empty if the matrix does not change.
    pub fn b_rows(&self) -> Vec<(usize, &[f32])> {
        let (mut rows, mut first) = (vec![(0, &[][..]); self.rows], 0);
        for Factors { first_row, rank, b, .. } in &self.factors {
            rows[*first_row..].iter_mut().zip(b.chunks(*rank)).for_each(|(row, weights)| *row = (first, weights));
            first += rank;
        }
        rows
    }
}

impl AdapterWeights {
    /// Reads the PEFT adapter in `folder` for `base`, which may be quantized. An adapter that is more than low-rank
    /// factors of the layers' products gives [`Error::CannotShare`].
    pub fn read(folder: &Path, base: &Network) -> Result<Self, Error> {
        let Network::Decoder(decoder) = base else { return Err(Error::CannotShare("its base is an encoder".into())) };
        let Adapter { config, .. } = Adapter::read(folder, &file_names(folder)?)?;
        let mut tensors = Tensors::of(&[Header::read(folder, ADAPTER_WEIGHTS)?], None)?;
        tensors.0.retain(|name, _| !unused::is_vision(name));
        let Saved { base, copies, mut updates, repeated } = Saved::sort(tensors, &config);
        let refuse = |what: &str, names: Vec<&String>| match Vec::from_iter(names.iter().map(|it| it.as_str())) {
            names if names.is_empty() => Ok(()),
            names => Err(Error::CannotShare(format!("it {what} {}", unused::list(&names)))),
        };
        refuse("replaces", base.0.keys().chain(copies.0.keys()).collect())?;
        refuse("repeats", repeated.iter().collect())?;
        let is_plain = |parts: &BTreeMap<_, _>| parts.keys().all(|it| matches!(it, AdapterPart::A | AdapterPart::B));
        refuse("is not plain LoRA in", updates.iter().filter(|it| !is_plain(it.1)).map(|it| it.0).collect())?;

        let (scaling, mut sites) = (config.scaling()?, Vec::new());
        for (stack, gated) in decoder.layers.iter().flat_map(|layer| Projection::ALL.map(|it| it.stack(layer))) {
            let (mut rows, mut factors) = (0, Vec::new());
            for dense in &stack {
                if let Some((module, parts)) = spellings(&dense.module).find_map(|name| updates.remove_entry(&name)) {
                    let update = LoraUpdate::new(dense, &module, parts, &config, &scaling)?;
                    factors.extend(update.low_rank.map(|it| Factors::read(folder, dense, &it, rows)).transpose()?);
                }
                rows += dense.rows;
            }
            sites.push(stack.first().filter(|_| !factors.is_empty()).map(|first| StackUpdate {
                module: first.module.clone(),
                rows,
                columns: first.columns,
                gated,
                factors,
            }));
        }
        refuse("changes more than the layers' projections:", updates.keys().collect())?;
        if sites.iter().all(Option::is_none) {
            return Err(Error::malformed(ADAPTER_WEIGHTS, "it holds no tensor of the text model"));
        }
        Ok(Self { sites })
    }

    pub fn parameters(&self) -> usize {
        self.sites.iter().flatten().flat_map(|site| &site.factors).map(|it| it.a.len() + it.b.len()).sum()
    }

    /// The site of the stack that begins with `module`, if the adapter changes it.
    pub fn site_of(&self, module: &str) -> Option<usize> {
        self.sites.iter().position(|site| site.as_ref().is_some_and(|site| site.module == module))
    }
}

impl Factors {
    fn read(folder: &Path, dense: &Dense, update: &LowRank, first_row: usize) -> Result<Self, Error> {
        let LowRank { ref left, ref right, rank, scale, .. } = *update;
        if rank > MAX_SHARED_RANK {
            return Err(Error::CannotShare(format!("its rank of {rank} is above {MAX_SHARED_RANK}")));
        }
        let (a, b) = (right.read(folder, [rank, dense.columns])?, left.read(folder, [dense.rows, rank])?);
        if !a.iter().chain(&b).chain([&scale]).all(|value| value.is_finite()) {
            return Err(Error::tensor(&format!("{}.lora", dense.module), "holds NaN or infinity"));
        }
        Ok(Self { module: dense.module.clone(), first_row, rank, scales: vec![scale; rank], a, b })
    }
}

impl Checkpoint {
    /// Takes a model that has an adapter apart. The base keeps the model's tokenizer and generation config.
    pub fn split_adapter(&self) -> Option<Result<(Self, AdapterWeights), Error>> {
        self.listing.has_adapter.then(|| {
            let (weights, mut base) = (AdapterWeights::read(self.folder(), self.network())?, self.clone());
            base.listing.has_adapter = false;
            base.matrices.values_mut().for_each(|stored| stored.update = None);
            Ok((base, weights))
        })
    }
}
