//! Which format each matrix gets.

use std::collections::{BTreeMap, BTreeSet};

use gauntlet_checkpoint::quantization::{Profile, coded_bytes, coding};
use gauntlet_checkpoint::{Checkpoint, Coding, Dense, Format, Network, Stack, Storage};

use crate::Options;

const STORED_UNALIKE: &str = "it is multiplied together with a matrix in another format, so it was rounded to int8";
const CAME_QUANTIZED: &str = "it came quantized, which vLLM cannot load: for vLLM, export it or quantize the source";

pub struct Plan {
    /// Each module's coding. Matrices that are not listed stay in floats.
    pub codings: BTreeMap<String, Coding>,
    /// The modules among `codings` that are stored in floats all the same.
    pub rounded_on_load: BTreeSet<String>,
    /// A note for each case in which matrices do not get the format that was asked for.
    pub notes: Vec<String>,
}

impl Plan {
    pub fn new(source: &Checkpoint, profile: Profile, options: &Options) -> Self {
        let (network, mut codings, mut exceptions) = (source.network(), BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (stack, in_block) in network.stacks() {
            for (dense, usual) in stack.iter().zip(profile.codings(source, &stack, in_block).unwrap_or_default()) {
                let (stored, columns) = (source.storage(dense), dense.columns);
                let (planned, exception) = if profile == Profile::Int4 && in_block && source.format().is_none() {
                    let planned = coding(Format::Int4, options.group_size, columns);
                    let instead = match planned.format {
                        Format::Int4 => format!("groups of {}", planned.group),
                        _ => "int8 with one scale a row".into(),
                    };
                    let why = format!("groups of {} do not divide {columns} columns, so {instead}", options.group_size);
                    (planned, (!columns.is_multiple_of(options.group_size)).then_some(why))
                } else {
                    let whole_groups = columns.is_multiple_of(usual.group);
                    let planned = if whole_groups { usual } else { coding(usual.format, columns, columns) };
                    let why = match stored {
                        _ if source.format().is_none() || stored == Storage::Codes(planned) => None,
                        _ if source.is_rounded_on_load(dense) => None,
                        Storage::Codes(own) if own.format != planned.format => Some(STORED_UNALIKE),
                        Storage::Float(_) => Some(STORED_UNALIKE),
                        _ => Some("no kernel takes it as it is stored, so it was rounded to int8"),
                    };
                    (planned, why.map(String::from))
                };
                codings.insert(dense.module.clone(), planned);
                exception.into_iter().for_each(|why| exceptions.entry(why).or_default().push(dense.module.clone()));
            }
        }
        let mut rounded_on_load = BTreeSet::new();
        for dense in embedding_and_head(source).filter(|dense| codings.contains_key(&dense.module)) {
            match source.storage(dense) {
                Storage::Float(_) => _ = rounded_on_load.insert(dense.module.clone()),
                _ => exceptions.entry(CAME_QUANTIZED.into()).or_default().push(dense.module.clone()),
            }
        }
        let notes = exceptions.into_iter().map(|(why, modules)| note(&modules, &why)).collect();
        Self { codings, rounded_on_load, notes }
    }

    /// Returns how the artifact's file holds a matrix, or `None` if in floats.
    pub fn stored(&self, dense: &Dense) -> Option<Coding> {
        self.codings.get(&dense.module).copied().filter(|_| !self.rounded_on_load.contains(&dense.module))
    }

    pub fn of(&self, stack: &[Dense]) -> Option<Vec<Coding>> {
        stack.iter().map(|dense| self.codings.get(&dense.module).copied()).collect()
    }

    pub fn is_int4(&self, dense: &Dense) -> bool {
        self.codings.get(&dense.module).is_some_and(|coding| coding.format == Format::Int4)
    }

    /// The extra bytes that a stack would take in int8.
    fn widening_bytes(&self, stack: &Stack<'_>) -> usize {
        let added = |dense: &&Dense| {
            coded_bytes(dense, wide(dense)).saturating_sub(coded_bytes(dense, self.codings[&dense.module]))
        };
        stack.iter().map(added).sum()
    }

    /// The bytes left in the layers' budget of `layer_bits` for each weight.
    fn spare_bytes(&self, source: &Checkpoint, layer_bits: f64) -> usize {
        let matrices: Vec<_> = source.network().blocks().into_iter().flatten().flatten().collect();
        let weights: usize = matrices.iter().map(|dense| dense.rows * dense.columns).sum();
        let taken = matrices.iter().map(|dense| coded_bytes(dense, self.codings[&dense.module])).sum();
        ((weights as f64 * layer_bits / 8.0) as usize).saturating_sub(taken)
    }

    fn narrow_stacks<'a>(&self, source: &'a Checkpoint) -> Vec<Stack<'a>> {
        source.network().blocks().into_iter().flatten().filter(|stack| self.is_int4(stack[0])).collect()
    }

    pub fn can_widen(&self, source: &Checkpoint, layer_bits: f64) -> bool {
        let spare = self.spare_bytes(source, layer_bits);
        self.narrow_stacks(source).iter().any(|stack| self.widening_bytes(stack) <= spare)
    }

    /// Spends the rest of the `layer_bits` budget on int8, for the stacks with the most `harm` for each extra byte.
    pub fn widen(&mut self, source: &Checkpoint, layer_bits: f64, harm: &BTreeMap<String, f64>) {
        let (mut spare, mut stacks) = (self.spare_bytes(source, layer_bits), self.narrow_stacks(source));
        let worth = |stack: &Stack<'_>| harm[&stack[0].module] / self.widening_bytes(stack) as f64;
        stacks.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
        let mut widened = Vec::new();
        for stack in stacks {
            let Some(left) = spare.checked_sub(self.widening_bytes(&stack)) else { continue };
            spare = left;
            self.codings.extend(stack.iter().map(|dense| (dense.module.clone(), wide(dense))));
            widened.extend(stack.iter().map(|dense| dense.module.clone()));
        }
        self.notes.push(note(&widened, "the most sensitive, so kept in int8"));
    }
}

/// Returns a chat model's embedding, and its head unless that is tied. vLLM reads a quantized embedding in only some
/// families, and never a tied one. Other kinds of model run only on our engine.
pub fn embedding_and_head(source: &Checkpoint) -> impl Iterator<Item = &Dense> {
    let chat_model = match source.network() {
        Network::Decoder(decoder) if source.architecture().classes.is_none() => Some(decoder),
        _ => None,
    };
    chat_model.into_iter().flat_map(|decoder| [&decoder.embedding].into_iter().chain(&decoder.head))
}

fn wide(dense: &Dense) -> Coding {
    coding(Format::Int8, Format::Int8.least_group(), dense.columns)
}

/// `modules` is not empty.
pub fn note(modules: &[String], what: &str) -> String {
    let others = if modules.len() > 1 { format!(" and {} more", modules.len() - 1) } else { String::new() };
    format!("{}{others}: {what}", modules[0])
}
