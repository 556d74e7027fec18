//! The service's command-line options, and the validated rules that they give.

use std::path::PathBuf;
use std::time::Duration;

use gauntlet_datafiles::conversations::to_answer;
use gauntlet_hub::{DEFAULT_JUDGE, Source};
use gauntlet_proto::v1::Endpoint;
use gauntlet_requests::endpoint::Address;
use gauntlet_requests::sampled::{self, Sampled};
use gauntlet_requests::{Invalid, conversations, in_range};
use gauntlet_stats::retirement::Policy;

use crate::judge::{DEFAULT_RUBRIC, JudgeSpec};

/// The default for the built-in conversations. It is enough to separate two models if one wins two thirds of the time.
const DEFAULT_BATTLES: u32 = 100;
const DEFAULT_JUDGE_DUTY: f64 = 0.2;
const MAX_RUBRIC_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum RetireBy {
    /// People's votes
    Human,
    /// The votes of --judge
    Judge,
    /// Nothing is retired
    None,
}

#[derive(Clone, clap::Args)]
#[group(id = "ranking")]
pub struct Args {
    /// The most conversations to judge a pair on; it stops once settled [default: all of --conversations, else 100]
    #[arg(long, env = "GAUNTLET_BATTLES", value_name = "N", value_parser = clap::value_parser!(u32).range(0..=100_000))]
    pub battles: Option<u32>,
    /// How far from 0.5 a win rate may be and still count as equal
    #[arg(long, env = "GAUNTLET_EQUAL_MARGIN", default_value = "0.05", value_name = "SHARE")]
    equal_margin: f64,
    /// Conversations to battle on, such as messages or prompts, as JSON, JSON Lines or CSV [default: 256 built-in ones]
    #[arg(long, env = "GAUNTLET_CONVERSATIONS", value_name = "FILE")]
    pub conversations: Option<PathBuf>,
    /// The reward model that judges battles, or a chat model's name at --judge-endpoint [default: builtin:judge-1]
    #[arg(long, env = "GAUNTLET_JUDGE", value_name = "MODEL")]
    pub judge: Option<String>,
    /// A server with OpenAI's API, on one of --endpoint-hosts, whose model --judge is the judge
    #[arg(long, env = "GAUNTLET_JUDGE_ENDPOINT", value_name = "URL", requires = "judge")]
    pub judge_endpoint: Option<String>,
    /// The name of the secret that holds that server's key
    #[arg(long, env = "GAUNTLET_JUDGE_KEY_SECRET", value_name = "NAME", requires = "judge_endpoint")]
    judge_key_secret: Option<String>,
    /// What that judge should prefer, in plain words [default: a correct answer that suits the persona]
    #[arg(long, env = "GAUNTLET_JUDGE_RUBRIC", value_name = "TEXT", requires = "judge_endpoint")]
    judge_rubric: Option<String>,
    /// How long a side may take in a battle that a person waits for
    #[arg(long, env = "GAUNTLET_REPLY_DEADLINE", default_value = "30", value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..=600))]
    reply_deadline: u32,
    /// Show people, and recommend, only the submissions whose safety score is measured, and at least this
    #[arg(long, env = "GAUNTLET_SAFETY_FLOOR", value_name = "SHARE")]
    safety_floor: Option<f64>,
    /// Also show people the entries and the challengers that the judge has found worse
    #[arg(long, env = "GAUNTLET_SHOW_WORSE_ENTRIES")]
    show_worse_entries: bool,
    /// The share of its time that the judge may spend on people's battles [default: 0.2, or 0 with --battles 0]
    #[arg(long, env = "GAUNTLET_JUDGE_DUTY", value_name = "SHARE")]
    judge_duty: Option<f64>,
    /// Whose votes retire submissions
    #[arg(long, env = "GAUNTLET_RETIRE_BY", default_value = "human", value_name = "BOARD")]
    retire_by: RetireBy,
    /// The battles after which a submission retires, unless it is among the leaders. A voter's battles count as one
    #[arg(long, env = "GAUNTLET_BATTLE_BUDGET", default_value = "5000", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    battle_budget: u32,
    /// How many of the best-rated live submissions are leaders
    #[arg(long, env = "GAUNTLET_LEADERS", default_value = "3", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    leaders: u16,
}

pub struct Rules {
    pub(crate) battles: u32,
    pub(crate) equal_margin: f64,
    pub(crate) conversations: Vec<Sampled>,
    pub(crate) judge: JudgeSpec,
    pub(crate) reply_deadline: Duration,
    pub(crate) safety_floor: Option<f64>,
    pub(crate) shows_worse_entries: bool,
    pub(crate) judge_duty: f64,
    /// Whether to carry on with challengers, trainings and people's battles. A platform for one job does not.
    pub serves_people: bool,
    pub(crate) retire_by: RetireBy,
    pub(crate) policy: Policy,
    /// Warnings about the options, for the caller to show at start-up.
    pub warnings: Vec<String>,
}

impl Args {
    pub fn rules(&self) -> Result<Rules, Invalid> {
        let set = self.conversations.as_deref().map(to_answer).transpose()?;
        let usual = if set.is_some() { u32::MAX } else { DEFAULT_BATTLES };
        let built_in = || (sampled::shuffled(conversations::built_in()), Vec::new());
        let (conversations, mut warnings) = set.map_or_else(built_in, |set| (set.content, set.warnings));
        let (battles, distinct) = (self.battles.unwrap_or(usual), conversations.len());
        if self.battles.is_some_and(|battles| distinct < battles as usize) {
            warnings.push(format!(
                "there are fewer distinct conversations ({distinct}) than battles ({battles}), and a pair meets once on each"
            ));
        }
        if self.retire_by == RetireBy::Judge && battles == 0 {
            warnings.push("--retire-by judge retires nothing with --battles 0".into());
        }
        Ok(Rules {
            battles,
            equal_margin: in_range("--equal-margin", self.equal_margin, 0.0..=0.25)?,
            conversations,
            judge: self.judge_spec()?,
            reply_deadline: Duration::from_secs(self.reply_deadline.into()),
            safety_floor: self.safety_floor.map(|floor| in_range("--safety-floor", floor, 0.0..=1.0)).transpose()?,
            shows_worse_entries: self.show_worse_entries,
            judge_duty: in_range(
                "--judge-duty",
                self.judge_duty.unwrap_or(if battles == 0 { 0.0 } else { DEFAULT_JUDGE_DUTY }),
                0.0..=1.0,
            )?,
            serves_people: true,
            retire_by: self.retire_by,
            policy: Policy { budget: self.battle_budget, leaders: self.leaders.into() },
            warnings,
        })
    }

    fn judge_spec(&self) -> Result<JudgeSpec, Invalid> {
        let model = self.judge.as_deref().unwrap_or(DEFAULT_JUDGE);
        let Some(url) = self.judge_endpoint.clone() else {
            return Ok(JudgeSpec { model: Source::canonical(model), chat: None });
        };
        let endpoint = Endpoint { url, key_secret: self.judge_key_secret.clone().unwrap_or_default() };
        Address::of(&endpoint).map_err(|error| Invalid(format!("the judge's {error}")))?;
        let rubric = self.judge_rubric.as_deref().unwrap_or(DEFAULT_RUBRIC).trim();
        in_range("--judge-rubric: length in bytes", rubric.len(), 1..=MAX_RUBRIC_BYTES)?;
        Ok(JudgeSpec { model: model.into(), chat: Some((endpoint, rubric.into())) })
    }
}
