//! The mixture of experts that several families put in a Llama-like layer.

use super::llama_like::{LlamaLike, module};
use crate::fused_experts::MAX_EXPERTS;
use crate::{Activation, Dense, Error, MixtureOfExperts, Routing};

/// This is twice as many as the largest published model has, and bounds the memory that a config can ask for.
const MAX_EXPERTS_IN_ALL: usize = 1 << 16;

/// What a family calls the parts of its mixture.
pub struct ExpertNames {
    pub block: &'static str,
    pub router: &'static str,
    /// The gate, up and down projections.
    pub matrices: [&'static str; 3],
}

pub struct Experts<'a> {
    model: &'a LlamaLike<'a>,
    names: ExpertNames,
    count: usize,
    width: usize,
    activation: Activation,
    routing: Routing,
}

impl<'a> Experts<'a> {
    pub fn read(model: &'a LlamaLike<'a>, names: ExpertNames, width: usize, renormalised: bool) -> Result<Self, Error> {
        // `transformers` takes either name, and saves some families under the one that their makers did not use.
        let config = model.config;
        let field = if config.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
        let most = MAX_EXPERTS.min(MAX_EXPERTS_IN_ALL / model.depth()?);
        let count = config.count(field, None, most)?;
        let top_k = config.count("num_experts_per_tok", None, count)?;
        Ok(Self {
            model,
            names,
            count,
            width,
            activation: model.activation()?,
            routing: Routing { top_k, renormalised },
        })
    }

    pub fn of_layer(&self, layer: usize) -> MixtureOfExperts {
        let (ExpertNames { block, router, matrices }, model) = (&self.names, self.model);
        let block = module(layer, block);
        let expert =
            |index| model.gated_mlp(&format!("{block}.experts.{index}"), *matrices, self.width, self.activation, false);
        MixtureOfExperts {
            // A small error in the router's scores changes which experts a token gets.
            router: Dense::new(format!("{block}.{router}"), self.count, model.hidden).exact(),
            routing: self.routing,
            experts: (0..self.count).map(expert).collect(),
            shared: None,
        }
    }
}
