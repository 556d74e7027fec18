//! The adapters that a decoder has loaded, and the products of a layer as those adapters change them.

use std::collections::HashMap;
use std::ops::Range;

use gauntlet_checkpoint::{AdapterWeights, Projection};

use crate::Output::Replace;
use crate::{AdapterId, Backend, Fault, LoraUpdates, NormWeights, Output};

pub struct Adapters<B: Backend> {
    narrow: bool,
    loaded: HashMap<AdapterId, LoadedAdapter<B>>,
}

pub struct LoadedAdapter<B: Backend> {
    weights: B::Adapter,
    /// Whether it changes each site.
    changes: Vec<bool>,
}

pub type AdapterRun<'a, B> = (Range<usize>, &'a LoadedAdapter<B>);

impl<B: Backend> Adapters<B> {
    pub fn new(narrow: bool) -> Self {
        Self { narrow, loaded: HashMap::new() }
    }

    pub fn load(&mut self, ops: &B, id: AdapterId, weights: &AdapterWeights) -> Result<(), Fault> {
        let changes = weights.sites.iter().map(Option::is_some).collect();
        self.loaded.insert(id, LoadedAdapter { weights: ops.adapter(weights, self.narrow)?, changes });
        Ok(())
    }

    pub fn unload(&mut self, id: AdapterId) {
        self.loaded.remove(&id);
    }

    pub fn of(&self, runs: &[(Range<usize>, AdapterId)]) -> Vec<AdapterRun<'_, B>> {
        runs.iter().map(|(rows, id)| (rows.clone(), &self.loaded[id])).collect()
    }
}

/// Computes one layer's products for the rows of a step.
pub struct LayerProducts<'a, B: Backend> {
    pub ops: &'a B,
    pub layer: usize,
    pub runs: &'a [AdapterRun<'a, B>],
}

impl<B: Backend> LayerProducts<'_, B> {
    pub fn linear(&self, input: &B::Rows, (which, matrix): (Projection, &B::Matrix), mode: Output, out: &mut B::Rows) {
        let site = which.site(self.layer);
        let changed = self.runs.iter().filter(|(_, adapter)| adapter.changes[site]);
        match Vec::from_iter(changed.map(|(rows, adapter)| (rows.clone(), &adapter.weights))).as_slice() {
            [] => self.ops.linear(input, matrix, mode, out),
            runs => self.ops.adapted_linear(input, matrix, LoraUpdates { site, runs }, mode, out),
        }
    }

    /// As [`Backend::consuming_linear`]. An adapter reads the input too, so with one it is kept.
    pub fn consuming_linear(
        &self,
        input: &mut B::Rows,
        product @ (_, matrix): (Projection, &B::Matrix),
        mode: Output,
        out: &mut B::Rows,
    ) {
        match self.runs.is_empty() {
            true => self.ops.consuming_linear(input, matrix, mode, out),
            false => self.linear(input, product, mode, out),
        }
    }

    /// As [`Backend::normalized_linear`]. An adapter reads the normalized rows too, so with one nothing is fused.
    pub fn normalized_linear(
        &self,
        input: &B::Rows,
        norm: &NormWeights<B::Rows>,
        product @ (_, matrix): (Projection, &B::Matrix),
        spare: &mut B::Rows,
        out: &mut B::Rows,
    ) {
        if self.runs.is_empty() {
            return self.ops.normalized_linear(input, norm, matrix, spare, out);
        }
        self.ops.normalize(input, norm, Replace, spare);
        self.linear(spare, product, Replace, out);
    }
}
