//! Reads a PEFT adapter, and applies it to its base checkpoint.

mod config;
mod experts;
mod plain;
mod saved;
mod shared;
mod update;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use self::config::AdapterConfig;
use self::saved::{AdapterPart, Saved};
pub use self::shared::{AdapterWeights, Factors, Projection, StackUpdate};

use crate::files::is_adapter;
use crate::listing::GENERATION_CONFIG;
use crate::lora::LoraUpdate;
use crate::tensors::{Tensors, spellings};
use crate::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG_FILE, Checkpoint, Error, HEAD_MODULE, Header, Network, read_json, unused,
};

const CLASSIFIER_HEADS: [&str; 3] = ["score", "classifier.out_proj", "classifier"];

pub struct Adapter {
    folder: PathBuf,
    config: AdapterConfig,
}

impl Adapter {
    /// Whether these files are an adapter's rather than a whole model's.
    pub fn is_among(files: &BTreeSet<String>) -> bool {
        is_adapter(files)
    }

    /// `files` lists every file of the adapter. The weights need not have been downloaded to `folder`.
    pub fn read(folder: &Path, files: &BTreeSet<String>) -> Result<Self, Error> {
        if !files.contains(ADAPTER_WEIGHTS) && files.contains("adapter_model.bin") {
            return Err(Error::Unsupported(
                "its adapter_model.bin is a pickle file, which can run code when read: save it as safetensors".into(),
            ));
        }
        if let Some(missing) = [ADAPTER_CONFIG, ADAPTER_WEIGHTS].into_iter().find(|file| !files.contains(*file)) {
            return Err(Error::MissingFile(missing.into()));
        }
        let config: AdapterConfig = read_json(folder, ADAPTER_CONFIG)?;
        config.check_supported()?;
        Ok(Self { folder: folder.to_owned(), config })
    }

    /// The base that it was trained on, and that base's revision, as its config names them.
    pub fn base(&self) -> Option<(&str, Option<&str>)> {
        let name = self.config.base_model_name_or_path.as_deref().filter(|name| !name.is_empty())?;
        Some((name, self.config.revision.as_deref().filter(|revision| !revision.is_empty())))
    }
}

impl Checkpoint {
    /// Applies `adapter` to this base as `peft` would. `header` is the header of the adapter's weights.
    pub fn with_adapter(mut self, adapter: &Adapter, header: Header) -> Result<Self, Error> {
        self.check_is_no_decision_model()?;
        if self.format().is_some() {
            return Err(Error::Unsupported("its base is quantized: name the unquantized model with --base".into()));
        }
        let (vision, text): (BTreeMap<_, _>, _) =
            Tensors::of(&[header], None)?.0.into_iter().partition(|(name, _)| unused::is_vision(name));
        let stored = Tensors(text);
        if stored.0.is_empty() {
            let problem = "it holds no tensor of the text model, so the adapter would change nothing";
            return Err(Error::malformed(ADAPTER_WEIGHTS, problem));
        }
        if !vision.is_empty() {
            let names = unused::list(&Vec::from_iter(vision.keys().map(String::as_str)));
            self.listing.warnings.push(format!("the adapter's changes to the vision tower are left out: {names}"));
        }
        let Saved { base, copies, mut updates, repeated } = Saved::sort(stored, &adapter.config);
        let own_files =
            [ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_CONFIG].map(|it| (it, Some(adapter.folder.join(it))));
        let has_generation_config = adapter.folder.join(GENERATION_CONFIG).is_file();
        let mut config = self.listing.config()?;
        self.overlay(&[&own_files[..2 + usize::from(has_generation_config)], &[(CONFIG_FILE, None)]].concat())?;

        let embedding = self.network().embedding().module.clone();
        let was_tied = matches!(self.network(), Network::Decoder(decoder) if decoder.head.is_none());
        let shares_copies = adapter.config.ensure_weight_tying == Some(true);
        self.replace_tensors(&base, &copies, was_tied, shares_copies);
        let weight = |module: &str| self.tensors.find(&format!("{module}.weight"));
        config["vocab_size"] = json!(weight(&embedding).and_then(|table| table.shape.first()));
        let head_tokens = adapter.config.trained_tokens(HEAD_MODULE);
        let shares_tokens =
            was_tied && (head_tokens.is_empty() || head_tokens == adapter.config.trained_tokens(&embedding));
        if shares_tokens {
            updates.entry(HEAD_MODULE.into()).or_default().remove(&AdapterPart::TokenRows);
            updates.retain(|_, parts| !parts.is_empty());
        }
        if was_tied {
            // Trainable token rows change both tied modules. Any other update changes only one, and so unties them.
            let mut of_embedding =
                spellings(&embedding).filter_map(|name| updates.get(&name)).flat_map(|parts| parts.keys());
            let is_updated =
                updates.contains_key(HEAD_MODULE) || of_embedding.any(|part| *part != AdapterPart::TokenRows);
            let [table, head] = [&embedding, HEAD_MODULE].map(weight);
            config["tie_word_embeddings"] =
                (!is_updated && table.zip(head).is_some_and(|it| self.are_equal(it))).into();
        }
        let labels = CLASSIFIER_HEADS.into_iter().find_map(weight).and_then(|head| head.shape.first().copied());
        let own_labels = self.architecture().classes.as_ref().map(|classes| classes.labels.len());
        if adapter.config.task_type.as_deref() == Some("SEQ_CLS") && (own_labels.is_none() || own_labels != labels) {
            config["architectures"] = json!([self.architecture().classifier_name()]);
            config["num_labels"] = json!(labels);
            config["id2label"] = Value::Null;
        }
        if config["tie_word_embeddings"] == true && was_tied {
            self.tensors.0.remove(&format!("{HEAD_MODULE}.weight"));
        }
        let path = self.folder().join(CONFIG_FILE);
        fs::write(&path, format!("{config:#}\n")).map_err(Error::io(&path))?;
        self.listing.describe(&config)?;
        self.listing.has_adapter = true;
        self.locate_all()?;

        let scaling = adapter.config.scaling()?;
        let mut fused = experts::take_fused(self.network(), &mut updates, &adapter.config, &scaling)?;
        for stored in self.matrices.values_mut() {
            if let Some(update) = fused.remove(&stored.dense.module) {
                stored.update = Some(update);
            } else if let Some((module, parts)) =
                spellings(&stored.dense.module).find_map(|name| updates.remove_entry(&name))
            {
                stored.update = Some(LoraUpdate::new(&stored.dense, &module, parts, &adapter.config, &scaling)?);
            }
        }
        self.tie_token_rows(&embedding, shares_tokens && copies.find(&format!("{HEAD_MODULE}.weight")).is_none());

        let read = BTreeSet::from_iter(self.network().tensor_names().iter().flat_map(|name| spellings(name)));
        let is_read = |name: &String| read.contains(name) || *name == format!("{HEAD_MODULE}.weight");
        let whole = [&base, &copies].into_iter().flat_map(|group| &group.0).filter(|(name, _)| !is_read(name));
        let parts = updates.values().flat_map(|parts| parts.values());
        let stray = whole.map(|(_, location)| location).chain(parts).map(|location| location.name.as_str());
        match Vec::from_iter(stray.chain(repeated.iter().map(String::as_str))).as_slice() {
            [] => Ok(self),
            names => Err(Error::Unsupported(format!(
                "its base has no place for the adapter's {}: is it the base that the adapter was trained on?",
                unused::list(names)
            ))),
        }
    }

    /// Replaces the base's tensors with those that the adapter stores in full.
    fn replace_tensors(&mut self, base: &Tensors, copies: &Tensors, was_tied: bool, shares_copies: bool) {
        let (table, head) = (self.network().embedding().weight(), format!("{HEAD_MODULE}.weight"));
        let original = self.matrices[&self.network().embedding().module].weight().clone();
        // A classifier's head has tensors that its base's network lacks.
        let saved = base.0.keys().chain(copies.0.keys());
        let of_head = saved.filter(|name| ["score.", "classifier.", "head."].iter().any(|it| name.starts_with(it)));
        let names = self.network().tensor_names().into_iter().chain([head.clone()]).chain(of_head.cloned());
        for name in Vec::from_iter(names) {
            let partner = [(&table, &head), (&head, &table)].into_iter().find(|pair| was_tied && *pair.0 == name);
            let of_partner = |group: &Tensors| group.find(partner?.1).cloned();
            let found = (copies.find(&name).cloned())
                .or_else(|| of_partner(copies).filter(|_| shares_copies))
                .or_else(|| base.find(&name).cloned())
                .or_else(|| of_partner(base))
                .or_else(|| partner.map(|_| original.clone()));
            self.tensors.0.extend(found.map(|location| (name, location)));
        }
    }

    /// Gives an untied head the embedding's trainable token rows, which `peft` still applies to both.
    fn tie_token_rows(&mut self, embedding: &str, is_tied: bool) {
        let rows = self.matrices[embedding].update.as_ref().and_then(|update| update.token_rows.clone());
        if let Some(head) = self.matrices.get_mut(HEAD_MODULE).filter(|_| is_tied && rows.is_some()) {
            head.update.get_or_insert_default().token_rows = rows;
        }
    }
}
