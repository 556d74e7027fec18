//! Which engine serves a chat model, and on how many GPUs.

use std::fmt;
use std::str::FromStr;

use gauntlet_proto::v1::SubmissionSpec;

use crate::{Invalid, in_range};

const MAX_GPUS: u32 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EngineKind {
    #[default]
    Native,
    Vllm,
}

impl EngineKind {
    const NAMES: [(Self, &str); 2] = [(Self::Native, "native"), (Self::Vllm, "vllm")];

    /// The engine of a spec that has been checked.
    pub fn of(spec: &SubmissionSpec) -> Self {
        spec.engine.parse().unwrap_or_default()
    }

    pub fn is_external(self) -> bool {
        self != Self::Native
    }

    pub fn check_gpus(self, gpus: u32) -> Result<(), Invalid> {
        match in_range("gpus", gpus, 1..=MAX_GPUS)? {
            2.. if self == Self::Native => {
                Err(Invalid("gpus: our own engine uses one: more need --engine vllm".into()))
            }
            _ => Ok(()),
        }
    }
}

/// An empty name means the default, because that is how a protobuf request omits the field.
impl FromStr for EngineKind {
    type Err = Invalid;

    fn from_str(name: &str) -> Result<Self, Invalid> {
        let found = Self::NAMES.into_iter().find(|(_, known)| known.eq_ignore_ascii_case(name.trim()));
        found.map(|(kind, _)| kind).or(name.is_empty().then(Self::default)).ok_or_else(|| {
            Invalid(format!("engine: must be {}, not \"{name:.100}\"", Self::NAMES.map(|(_, name)| name).join(" or ")))
        })
    }
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

/// How vLLM is started. Only the operator sets these, and the deployer hands them on to its replicas.
#[derive(Clone, clap::Args)]
#[group(id = "vllm")]
pub struct VllmArgs {
    /// The command that runs vLLM, to which `serve MODEL` and its flags are added
    #[arg(long, env = "GAUNTLET_VLLM_COMMAND", default_value = "vllm", value_name = "COMMAND", value_parser = command)]
    vllm_command: Words,
    /// Further flags for vLLM, which override ours, such as '--enforce-eager --dtype float32'
    #[arg(long, env = "GAUNTLET_VLLM_FLAGS", value_name = "FLAGS", value_parser = words, allow_hyphen_values = true)]
    vllm_flags: Option<Words>,
}

/// A text, and the words that a shell would split it into.
#[derive(Clone)]
struct Words(String, Vec<String>);

fn words(text: &str) -> Result<Words, &'static str> {
    Ok(Words(text.into(), shlex::split(text).ok_or("a quote is not closed")?))
}

fn command(text: &str) -> Result<Words, &'static str> {
    Some(words(text)?).filter(|words| !words.1.is_empty()).ok_or("it is empty")
}

impl VllmArgs {
    pub fn command(&self) -> Vec<String> {
        self.vllm_command.1.clone()
    }

    pub fn flags(&self) -> Vec<String> {
        self.vllm_flags.iter().flat_map(|flags| flags.1.clone()).collect()
    }

    /// The flags that give a replica these same settings.
    pub fn for_replica(&self) -> impl Iterator<Item = String> {
        let flags = self.vllm_flags.iter().map(|flags| format!("--vllm-flags={}", flags.0));
        [format!("--vllm-command={}", self.vllm_command.0)].into_iter().chain(flags)
    }
}
