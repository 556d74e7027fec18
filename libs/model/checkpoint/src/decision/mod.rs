//! Decision 2.0: a decoder, its backbone, under a head that scores the options of a question.
//!
//! It is published as a [`Package`], with subfolders. A checkpoint of it is one flat folder, and so is its artifact:
//! the backbone's files, the [`DECISION_FILES`], and the package's [`DecisionSettings`] within `config.json`.

mod head;
mod package;
mod settings;

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use serde_json::json;

pub use self::head::{DecisionHead, HeadSide};
pub use self::package::{ADAPTER_FOLDER, BACKBONE_FOLDER, PACKAGE_MANIFEST, Package};
pub use self::settings::{DecisionSettings, QuestionType};
use crate::{Architecture, CONFIG_FILE, Checkpoint, Classes, Error, Listing, Network};

const ARCHITECTURE: &str = "Decision2Model";
const DECISION_CONFIG: &str = "decision_config.json";
const DECISION_WEIGHTS: &str = "decision_head.safetensors";
/// The files that a decision model has besides its backbone's.
pub const DECISION_FILES: [&str; 2] = [DECISION_CONFIG, DECISION_WEIGHTS];
/// The field of a flat checkpoint's `config.json` that holds its [`DecisionSettings`].
const SETTINGS_FIELD: &str = "gauntlet_decision";

impl Architecture {
    pub fn is_decision_model(&self) -> bool {
        self.name == ARCHITECTURE
    }
}

impl Listing {
    /// If `config` says that this is a decision model, reads its head and puts it in place of the backbone's.
    pub(crate) fn attach_decision_head(&mut self, config: &serde_json::Value) -> Result<(), Error> {
        let Some(settings) = config.get(SETTINGS_FIELD) else { return Ok(()) };
        let settings = DecisionSettings::parse(settings)
            .map_err(|problem| Error::malformed(CONFIG_FILE, format!("{SETTINGS_FIELD}: {problem}")))?;
        let architecture = &mut self.architecture;
        let head = DecisionHead::read(&self.folder, architecture, settings)?;
        if let Network::Decoder(decoder) = &mut architecture.network {
            decoder.head = None;
        }
        architecture.name = ARCHITECTURE.into();
        architecture.context = architecture.context.min(head.settings.max_input_tokens);
        // Its labels come with each question, so it has none of its own.
        architecture.classes = Some(Classes::default());
        self.decision_head = Some(Arc::new(head));
        Ok(())
    }
}

impl Checkpoint {
    /// Turns this backbone, with the package's adapter already applied if it has one, into the package's model.
    pub fn with_decision_head(mut self, package: &Package) -> Result<Self, Error> {
        let mut config = if package.has_adapter() { self.listing.config()? } else { package.backbone_config()? };
        config[SETTINGS_FIELD] = json!(package.settings()?);
        let own = DECISION_FILES.map(|file| (file, Some(package.folder().join(file))));
        self.overlay(&[&own[..], &[(CONFIG_FILE, None)]].concat())?;
        let path = self.folder().join(CONFIG_FILE);
        fs::write(&path, format!("{config:#}\n")).map_err(Error::io(&path))?;
        self.listing.attach_decision_head(&config)?;
        let modules = BTreeSet::from_iter(self.listing.architecture.network.matrices().map(|dense| &dense.module));
        self.matrices.retain(|module, _| modules.contains(module));
        Ok(self)
    }

    pub fn decision_head(&self) -> Option<&Arc<DecisionHead>> {
        self.listing.decision_head.as_ref()
    }

    /// Refuses a decision model, where another model is to be built on this one.
    pub fn check_is_no_decision_model(&self) -> Result<(), Error> {
        match self.decision_head() {
            Some(_) => Err(Error::Unsupported("it is a decision model, which only answers questions".into())),
            None => Ok(()),
        }
    }
}
