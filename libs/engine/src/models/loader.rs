//! Brings a checkpoint's tensors to a device, quantizing them on the way if the profile asks for it.

use std::sync::Arc;

use gauntlet_checkpoint::{self as checkpoint, Activation, Checkpoint, Dense, Heads, NormKind};
use gauntlet_quant::{Int8Matrix, Profile};

use super::LoadError;
use crate::{Backend, CacheLayout, Norm, Parts, Weights};

pub struct Loader<'a, B> {
    pub backend: &'a Arc<B>,
    checkpoint: &'a Checkpoint,
    int8: bool,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: &'a Arc<B>, checkpoint: &'a Checkpoint, profile: Profile) -> Result<Self, LoadError> {
        profile.check(checkpoint)?;
        Ok(Self { backend, checkpoint, int8: profile == Profile::Int8 })
    }

    pub fn cache_layout(&self, layers: usize, heads: Heads) -> CacheLayout {
        CacheLayout { layers, heads, narrow: self.int8 }
    }

    pub fn matrix(&self, dense: &Dense, activation: Option<Activation>) -> Result<B::Matrix, LoadError> {
        Ok(self.backend.matrix(Weights { activation, ..self.weights(&[dense])? }))
    }

    pub fn stacked(&self, parts: &[Dense]) -> Result<B::Matrix, LoadError> {
        Ok(self.backend.matrix(self.weights(&parts.iter().collect::<Vec<_>>())?))
    }

    /// The MLP's way up, with its gate and activation, and its way down.
    pub fn mlp(&self, mlp: &checkpoint::Mlp) -> Result<[B::Matrix; 2], LoadError> {
        let up = self.weights(&mlp.gate.iter().chain([&mlp.up]).collect::<Vec<_>>())?;
        let up = self.backend.matrix(Weights { activation: Some(mlp.activation), gated: mlp.gate.is_some(), ..up });
        Ok([up, self.matrix(&mlp.down, None)?])
    }

    pub fn norm(&self, norm: &checkpoint::Norm) -> Result<Norm<B::Rows>, LoadError> {
        let bias = norm.bias().map(|name| self.checkpoint.tensor(&name)).transpose()?;
        Ok(Norm {
            weight: self.rows(&self.norm_weight(norm)?, norm.size),
            bias: bias.map(|bias| self.rows(&bias.to_vec(), norm.size)),
            epsilon: norm.epsilon,
        })
    }

    /// One norm, with a row of weights for each query head and then each key head.
    pub fn head_norm(&self, [queries, keys]: &[checkpoint::Norm; 2], heads: Heads) -> Result<Norm<B::Rows>, LoadError> {
        let weight = [self.norm_weight(queries)?.repeat(heads.queries), self.norm_weight(keys)?.repeat(heads.keys)];
        Ok(Norm { weight: self.rows(&weight.concat(), heads.size), bias: None, epsilon: queries.epsilon })
    }

    fn norm_weight(&self, norm: &checkpoint::Norm) -> Result<Vec<f32>, LoadError> {
        let mut weight = self.checkpoint.tensor(&norm.weight())?.to_vec();
        if norm.kind == NormKind::RmsFromOne {
            weight.iter_mut().for_each(|weight| *weight += 1.0);
        }
        Ok(weight)
    }

    fn rows(&self, values: &[f32], width: usize) -> B::Rows {
        let mut rows = B::Rows::default();
        self.backend.upload(values, width, &mut rows);
        rows
    }

    fn weights(&self, parts: &[&Dense]) -> Result<Weights, LoadError> {
        let names = parts.iter().map(|dense| dense.weight());
        let matrices = if self.int8 && parts.iter().all(|dense| dense.quantizable) {
            Parts::Int8(names.map(|name| Int8Matrix::load(self.checkpoint, &name)).collect::<Result<_, _>>()?)
        } else {
            Parts::Float(names.map(|name| self.checkpoint.tensor(&name)).collect::<Result<_, _>>()?)
        };
        let mut bias = Vec::new();
        for name in parts.iter().filter_map(|dense| dense.bias()) {
            bias.extend(self.checkpoint.tensor(&name)?.to_vec());
        }
        Ok(Weights { bias: Some(bias).filter(|bias| !bias.is_empty()), ..matrices.into() })
    }
}
