//! What a network keeps for each sequence: keys and values in blocks, and recurrent states.
//!
//! A layer with a sliding window needs only a sequence's latest blocks. Where such layers are the majority, a block
//! holds only as many layers as have full attention, and the others are dealt out to further block tables of that many
//! layers each. All the tables draw on one pool, so no memory is set aside for either kind:
//!
//! ```text
//! layers            L0 L1 F2 L3 L4 F5
//! full table        F2 F5          [ 0 ][ 1 ][ 2 ][ 3 ][ 4 ]
//! windowed table 0  L0 L1                         [ 5 ][ 6 ]
//! windowed table 1  L3 L4                         [ 7 ][ 8 ]
//! ```

use crate::{Decoder, DeltaNetShape, Heads, Mixer, Network};

#[derive(Clone, Debug, Default)]
pub struct CachePlan {
    /// A block id is valid in every group.
    pub kv_groups: Vec<KvCacheGroup>,
    pub windowed: Option<WindowedTables>,
    /// A state id is valid in every group.
    pub state_groups: Vec<StateGroup>,
    /// One for each layer of a decoder.
    pub places: Vec<CachePlace>,
}

/// Attention layers whose heads have one shape, so that one paged KV cache can hold them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCacheGroup {
    pub heads: Heads,
    pub layers: usize,
}

/// Recurrent layers of one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateGroup {
    pub shape: DeltaNetShape,
    pub layers: usize,
}

/// The block tables that keep only a sequence's last `window` positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowedTables {
    pub count: usize,
    pub window: usize,
}

/// Where one layer keeps its keys and values, or its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CachePlace {
    pub group: usize,
    pub layer: usize,
    /// This is `None` for the full table, and for a state.
    pub windowed_table: Option<usize>,
}

impl Network {
    pub fn cache_plan(&self) -> CachePlan {
        match self {
            Self::Decoder(decoder) => decoder.cache_plan(),
            // An encoder keeps nothing between calls, so all its layers reuse one layer of cache.
            Self::Encoder(encoder) => {
                CachePlan { kv_groups: vec![KvCacheGroup { heads: encoder.heads, layers: 1 }], ..CachePlan::default() }
            }
        }
    }
}

impl Decoder {
    pub fn cache_plan(&self) -> CachePlan {
        let split = self.split_by_window();
        let mut plan = CachePlan { windowed: split.map(|(tables, _)| tables), ..CachePlan::default() };
        let (mut kv_groups, mut state_groups, mut windowed_layers) = (Vec::new(), Vec::new(), 0);
        for layer in &self.layers {
            plan.places.push(match (&layer.mixer, split) {
                (Mixer::Attention(attention), Some((_, per_table))) if attention.params.window.is_some() => {
                    let (table, layer) = (windowed_layers / per_table, windowed_layers % per_table);
                    windowed_layers += 1;
                    CachePlace { group: 0, layer, windowed_table: Some(table) }
                }
                (Mixer::Attention(attention), _) => add_layer(&mut kv_groups, attention.heads),
                (Mixer::DeltaNet(net), _) => add_layer(&mut state_groups, net.shape),
            });
        }
        plan.kv_groups = kv_groups.into_iter().map(|(heads, layers)| KvCacheGroup { heads, layers }).collect();
        plan.state_groups = state_groups.into_iter().map(|(shape, layers)| StateGroup { shape, layers }).collect();
        plan
    }

    /// Returns the windowed tables and the layers in each, if the model gains from them.
    fn split_by_window(&self) -> Option<(WindowedTables, usize)> {
        let attentions = Vec::from_iter(self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        }));
        let windows = Vec::from_iter(attentions.iter().filter_map(|attention| attention.params.window));
        let (window, full) = (*windows.iter().max()?, attentions.len() - windows.len());
        let have_one_shape = attentions.iter().all(|attention| attention.heads == attentions[0].heads);
        (have_one_shape && (1..=windows.len()).contains(&full))
            .then(|| (WindowedTables { count: windows.len().div_ceil(full), window }, full))
    }
}

/// Counts a layer in the group with this shape, or in a new one.
fn add_layer<Shape: PartialEq>(groups: &mut Vec<(Shape, usize)>, shape: Shape) -> CachePlace {
    let group = groups.iter().position(|(known, _)| *known == shape).unwrap_or_else(|| {
        groups.push((shape, 0));
        groups.len() - 1
    });
    groups[group].1 += 1;
    CachePlace { group, layer: groups[group].1 - 1, windowed_table: None }
}
