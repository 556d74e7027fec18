//! A Decision 2.0 package, as it is published.
//!
//! ```text
//! config.json                  says only that this is a package
//! MODEL_MANIFEST.json          the input limit, the calibration and, for an adapter, its base
//! decision_config.json  decision_head.safetensors  tokenizer.json
//! backbone/ or adapter/        a whole model with no head, or a PEFT adapter
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{ARCHITECTURE, DECISION_CONFIG, DECISION_FILES, DecisionSettings, QuestionType};
use crate::{CONFIG_FILE, Error, Listing, read_json};

pub const PACKAGE_MANIFEST: &str = "MODEL_MANIFEST.json";
pub const BACKBONE_FOLDER: &str = "backbone";
pub const ADAPTER_FOLDER: &str = "adapter";

const FORMAT: &str = "vllm-sr-decision";
const WHOLE_PROFILE: &str = "qwen-full";
const ADAPTER_PROFILE: &str = "qwen-adapter";
const ADAPTER_FORMAT: &str = "peft-lora/1";

pub struct Package {
    folder: PathBuf,
    manifest: PackageManifest,
}

#[derive(Deserialize)]
struct PackageManifest {
    profile: String,
    max_input_tokens: usize,
    #[serde(default)]
    identity: Value,
    #[serde(default)]
    calibration: Value,
    score_bias: Option<ScoreBias>,
    base: Option<Base>,
}

#[derive(Deserialize)]
struct ScoreBias {
    offsets: BTreeMap<usize, Vec<f32>>,
}

#[derive(Deserialize)]
struct Base {
    repo_id: String,
    revision: String,
}

#[derive(Deserialize)]
struct Calibration {
    calibration_version: Value,
    model_sha256: Value,
    temperature_by_type: BTreeMap<QuestionType, f32>,
}

impl Package {
    pub fn is_in(folder: &Path) -> bool {
        let is_package =
            |config: Value| config["decision_format"] == FORMAT || config["architectures"][0] == ARCHITECTURE;
        read_json(folder, CONFIG_FILE).is_ok_and(is_package)
    }

    /// `files` lists the top folder. The weights and the calibration need not have been downloaded yet.
    pub fn read(folder: &Path, files: &BTreeSet<String>) -> Result<Self, Error> {
        let require = |file: &str| if files.contains(file) { Ok(()) } else { Err(Error::MissingFile(file.into())) };
        let config: Value = read_json(folder, CONFIG_FILE)?;
        only(CONFIG_FILE, "format_version", &config["format_version"], &[json!(2)])?;
        only(CONFIG_FILE, "package_schema", &config["package_schema"], &[json!("dev2-package/1")])?;
        DECISION_FILES.into_iter().chain([PACKAGE_MANIFEST]).try_for_each(require)?;

        let manifest: Value = read_json(folder, PACKAGE_MANIFEST)?;
        only(PACKAGE_MANIFEST, "schema", &manifest["schema"], &[json!("dev2-package-manifest/1")])?;
        only(PACKAGE_MANIFEST, "profile", &manifest["profile"], &[json!(WHOLE_PROFILE), json!(ADAPTER_PROFILE)])?;
        let package = Self { folder: folder.to_owned(), manifest: read_json(folder, PACKAGE_MANIFEST)? };
        let formats =
            if package.has_adapter() { vec![json!(ADAPTER_FORMAT)] } else { vec![json!("full"), Value::Null] };
        let stated = &read_json::<Value>(folder, DECISION_CONFIG)?["checkpoint_format"];
        only(DECISION_CONFIG, "checkpoint_format", stated, &formats)?;

        match package.calibration_file() {
            // This also keeps a manifest from naming a file outside the package.
            Some(file) => require(file)?,
            None if [Value::Null, json!({})].contains(&package.manifest.calibration) => {}
            None => return Err(Error::malformed(PACKAGE_MANIFEST, "calibration: it names no file")),
        }
        if package.has_adapter() && package.base().is_none() {
            return Err(Error::malformed(PACKAGE_MANIFEST, "base: is missing, and an adapter needs one"));
        }
        Ok(package)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn has_adapter(&self) -> bool {
        self.manifest.profile == ADAPTER_PROFILE
    }

    /// The repo that its adapter was trained on, and that repo's revision.
    pub fn base(&self) -> Option<(&str, Option<&str>)> {
        self.manifest.base.as_ref().map(|base| (base.repo_id.as_str(), Some(base.revision.as_str())))
    }

    pub fn calibration_file(&self) -> Option<&str> {
        self.manifest.calibration["file"].as_str()
    }

    /// `files` lists the backbone's folder.
    pub fn backbone(&self, files: &BTreeSet<String>) -> Result<Listing, Error> {
        if !files.contains(CONFIG_FILE) {
            return Err(Error::MissingFile(format!("{BACKBONE_FOLDER}/{CONFIG_FILE}")));
        }
        Listing::described_by(&self.folder.join(BACKBONE_FOLDER), files, &self.backbone_config()?)
    }

    /// The backbone is saved with no head, so it is read as a language model whose head is tied.
    pub(super) fn backbone_config(&self) -> Result<Value, Error> {
        let file = format!("{BACKBONE_FOLDER}/{CONFIG_FILE}");
        let whole: Value = read_json(&self.folder, &file)?;
        let mut config = whole.get("text_config").unwrap_or(&whole).clone();
        only(&file, "model_type", &config["model_type"], &[json!("qwen3"), json!("qwen3_5_text"), json!("qwen3_5")])?;
        let (class, kind) = match config["model_type"] == "qwen3" {
            true => ("Qwen3ForCausalLM", "qwen3"),
            false => ("Qwen3_5ForCausalLM", "qwen3_5_text"),
        };
        (config["architectures"], config["model_type"]) = (json!([class]), json!(kind));
        config["tie_word_embeddings"] = true.into();
        Ok(config)
    }

    pub(super) fn settings(&self) -> Result<DecisionSettings, Error> {
        let manifest = &self.manifest;
        let mut settings = DecisionSettings {
            max_input_tokens: manifest.max_input_tokens,
            temperature_by_type: None,
            score_offsets: manifest.score_bias.as_ref().map(|bias| bias.offsets.clone()).unwrap_or_default(),
        };
        settings = settings.checked().map_err(|problem| Error::malformed(PACKAGE_MANIFEST, problem))?;
        let Some(file) = self.calibration_file() else { return Ok(settings) };
        let calibration: Calibration = read_json(&self.folder, file)?;
        let versions = [json!("decision2-per-type-temperature/1")];
        only(file, "calibration_version", &calibration.calibration_version, &versions)?;
        if calibration.model_sha256 != manifest.identity["model_sha256"] {
            return Err(Error::malformed(
                file,
                format!("model_sha256: is not that of the model in {PACKAGE_MANIFEST}"),
            ));
        }
        settings.temperature_by_type = Some(calibration.temperature_by_type);
        settings.checked().map_err(|problem| Error::malformed(file, problem))
    }
}

fn only(file: &str, field: &str, value: &Value, supported: &[Value]) -> Result<(), Error> {
    if supported.contains(value) {
        return Ok(());
    }
    let supported = Vec::from_iter(supported.iter().map(Value::to_string)).join(" or ");
    Err(Error::Unsupported(format!("{file}: {field} is {value}, and this Decision 2.0 package needs {supported}")))
}
