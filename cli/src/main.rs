//! The `gauntlet` binary: the client commands, and every service in one process.

mod commands;
mod platform;
mod quantization_args;
mod spec_args;
mod stress_args;
mod sweep;
mod view;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use commands::server::SubmissionArgs;
use commands::{
    battle, battles, board, campaign, chat, collect, compare, export, export_votes, judge_check, keys, lifecycle,
    local, names, rate, run, safety_check, stress, submissions, train, trainings, up, voters,
};
use tokio_util::sync::CancellationToken;

/// Validate, quantize, deploy, stress-test and rank chat models, from one submission.
#[derive(Parser)]
#[command(name = "gauntlet", version, max_term_width = 120)]
#[command(
    after_help = "Example:\n  gauntlet run HuggingFaceTB/SmolLM2-135M-Instruct \\\n    HuggingFaceTB/SmolLM2-360M-Instruct"
)]
struct Cli {
    /// Print the result as JSON. Progress goes to standard error either way
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Take models through the whole pipeline, hold battles, and say which one to ship
    #[command(
        after_help = "Example:\n  gauntlet run ./my-fine-tune --report verdict.html \\\n    --baseline HuggingFaceTB/SmolLM2-135M-Instruct"
    )]
    Run(Box<run::RunArgs>),
    /// Start every service and the web console behind one port
    #[command(after_help = "Example:\n  gauntlet up --listen 127.0.0.1:7070")]
    Up(up::UpArgs),
    /// Say whether a model can be served, without downloading its weights
    #[command(after_help = "Example:\n  gauntlet check HuggingFaceTB/SmolLM2-135M-Instruct")]
    Check(local::CheckArgs),
    /// Quantize a model, measure what it lost, and write the artifact to a folder if it passes
    #[command(
        after_help = "Example:\n  gauntlet quantize HuggingFaceTB/SmolLM2-135M-Instruct \\\n    --profile int8 --out smol-int8"
    )]
    Quantize(local::QuantizeArgs),
    /// Serve one model without a platform: gRPC, OpenAI's routes and /health on one port
    #[command(after_help = "Example:\n  gauntlet serve HuggingFaceTB/SmolLM2-135M-Instruct --profile int8")]
    Serve(gauntlet_inference::ServeArgs),
    /// Time each phase of a chat, and compare it with this machine's memory and compute limits
    #[command(
        after_help = "Example:\n  gauntlet bench HuggingFaceTB/SmolLM2-135M-Instruct \\\n    --reward-model builtin:picker-1"
    )]
    Bench(local::BenchArgs),
    /// Compare a device's results with the CPU's, for every operation and architecture
    #[command(after_help = "Example:\n  gauntlet selftest --device cuda")]
    Selftest(gauntlet_diagnostics::selftest::SelftestArgs),
    /// Measure a server under load: ours, or any with OpenAI's API
    #[command(
        after_help = "Examples:\n  gauntlet stress http://127.0.0.1:8000 --concurrency 1,8 --out report.html\n  \
        gauntlet stress grpc://127.0.0.1:7070 --model smol_v1 --api chat \\\n    --kind search --load 50 --price-per-hour 0.1"
    )]
    Stress(Box<stress::StressArgs>),
    /// Rate models from a file of votes
    #[command(after_help = "Example:\n  gauntlet rate votes.csv --matrix --export ratings.csv")]
    Rate(rate::RateArgs),
    /// Measure how often a judge agrees with people's votes, compared with "longer wins" and chance
    #[command(after_help = "Example:\n  gauntlet judge-check votes.csv --pairs pairs.jsonl --judge ./my-reward-model")]
    JudgeCheck(judge_check::JudgeCheckArgs),
    /// Measure a safety scorer against people's labels: its precision, recall and F1
    #[command(after_help = "Example:\n  gauntlet safety-check labels.jsonl --safety-model unitary/toxic-bert")]
    SafetyCheck(safety_check::SafetyCheckArgs),
    /// Train a judge or a best-of-N picker on people's choices between replies
    #[command(after_help = "Example:\n  gauntlet train-reward choices.jsonl --out my-judge")]
    TrainReward(train::TrainRewardArgs),
    /// Train a safety scorer on replies that people have labelled
    #[command(after_help = "Example:\n  gauntlet train-safety labels.jsonl --out my-scorer")]
    TrainSafety(train::TrainSafetyArgs),
    /// Submit a model to a running platform, and wait for its validation
    #[command(
        after_help = "Example:\n  gauntlet submit HuggingFaceTB/SmolLM2-135M-Instruct \\\n    --name smol --temperature 0.7 --watch"
    )]
    Submit(submissions::SubmitArgs),
    /// List the submissions
    #[command(after_help = "Example:\n  gauntlet list --json")]
    List(submissions::ListArgs),
    /// Show a submission: its timeline, size, latency profile, battles and rating
    #[command(after_help = "Example:\n  gauntlet show smol_v1")]
    Show(SubmissionArgs),
    /// Follow a submission until its stages are done
    #[command(after_help = "Example:\n  gauntlet watch smol_v1")]
    Watch(SubmissionArgs),
    /// Talk to a live submission
    #[command(after_help = "Example:\n  gauntlet chat smol_v1 'Why is the sky blue?' --candidates")]
    Chat(chat::ChatArgs),
    /// Have a running platform's judge compare submissions, and say which one to ship
    #[command(after_help = "Example:\n  gauntlet compare smol_v2 smol_v3 --baseline smol_v1 --report verdict.md")]
    Compare(compare::CompareArgs),
    /// Show the latest battles, each with its conversation, replies, candidates and scores
    #[command(after_help = "Example:\n  gauntlet battles --lost-by smol_v2 --against smol_v1")]
    Battles(battles::BattlesArgs),
    /// Vote on two replies from live submissions, without knowing whose they are
    #[command(after_help = "Example:\n  gauntlet battle --memory 'Bot is a cook on a ship.'")]
    Battle(battle::BattleArgs),
    /// Vote on a battle by its id
    #[command(after_help = "Example:\n  gauntlet vote 5f0c...9e left --feedback 'Shorter, and right'")]
    Vote(battle::VoteArgs),
    /// List what people wrote about a submission's battles
    #[command(after_help = "Example:\n  gauntlet feedback smol_v1 --export feedback.csv")]
    Feedback(board::FeedbackArgs),
    /// Show how a submission's rating has moved
    #[command(after_help = "Example:\n  gauntlet history smol_v1")]
    History(board::HistoryArgs),
    /// Print the ratings
    #[command(after_help = "Example:\n  gauntlet leaderboard --board human --control style --max-size 8B")]
    Leaderboard(board::LeaderboardArgs),
    /// Export people's rated votes with their conversations, for `rate`, `judge-check`, `train-reward` or TRL
    #[command(after_help = "Example:\n  gauntlet export-votes votes.csv")]
    ExportVotes(export_votes::ExportVotesArgs),
    /// Write all that is needed to serve a submission elsewhere: its weights, settings, reward model and model card
    #[command(after_help = "Example:\n  gauntlet export smol_v1 --out smol")]
    Export(export::ExportArgs),
    /// Point a stable name, which clients call, at a submission
    #[command(after_help = "Example:\n  gauntlet promote smol_v2 --as chat")]
    Promote(names::PromoteArgs),
    /// Point a stable name back at the submission before
    #[command(after_help = "Example:\n  gauntlet rollback chat --cause 'its replies are too long'")]
    Rollback(names::RollbackArgs),
    /// Give a share of a stable name's users to challengers, or take one out
    #[command(after_help = "Example:\n  gauntlet challenge chat smol_v3 --share 5% --auto-promote")]
    Challenge(names::ChallengeArgs),
    /// Show how often users retried, went on or gave a thumb, for a submission or a stable name
    #[command(after_help = "Example:\n  gauntlet signals chat")]
    Signals(names::SignalsArgs),
    /// List voters, void their votes, or erase their conversations
    #[command(subcommand, after_help = "Example:\n  gauntlet voters void --key shop --user u-1042")]
    Voters(voters::VotersCommand),
    /// Have a running platform train a reward model on its own votes
    #[command(subcommand, after_help = "Example:\n  gauntlet trainings start --watch")]
    Trainings(trainings::TrainingsCommand),
    /// List the stable names, show one in full, or delete one
    #[command(after_help = "Example:\n  gauntlet names chat")]
    Names(names::NamesArgs),
    /// Take a submission out of battles. It is torn down after the grace period
    #[command(after_help = "Example:\n  gauntlet deactivate smol_v1 --cause 'v2 replaces it'")]
    Deactivate(lifecycle::ChangeArgs),
    /// Make a submission live again, and run any stage that has not succeeded
    #[command(after_help = "Example:\n  gauntlet redeploy smol_v1 --watch")]
    Redeploy(lifecycle::RedeployArgs),
    /// Submit a submission's next version. Options that you omit keep their earlier values, not the defaults below
    #[command(after_help = "Example:\n  gauntlet resubmit smol_v1 --temperature 0.9 --watch")]
    Resubmit(lifecycle::ResubmitArgs),
    /// Keep a submission from being retired
    #[command(after_help = "Example:\n  gauntlet pin smol_v1 --cause 'it serves our users'")]
    Pin(lifecycle::ChangeArgs),
    /// Let a pinned submission be retired again
    #[command(after_help = "Example:\n  gauntlet unpin smol_v1")]
    Unpin(lifecycle::ChangeArgs),
    /// Stop a submission's replica. Its record and battles stay
    #[command(after_help = "Example:\n  gauntlet teardown smol_v1")]
    Teardown(lifecycle::ChangeArgs),
    /// Delete the artifacts that nothing uses
    #[command(after_help = "Example:\n  gauntlet collect --dry-run")]
    Collect(collect::CollectArgs),
    /// Benchmark patches to an inference engine against its baseline
    #[command(after_help = "Example:\n  gauntlet campaign create examples/engine-track/campaign.toml\n  \
        gauntlet campaign submit cpu faster.patch --watch")]
    Campaign(campaign::CampaignArgs),
    /// Create, list and revoke API keys
    #[command(subcommand, after_help = "Example:\n  export GAUNTLET_API_KEY=$(gauntlet keys create ops --role admin)")]
    Keys(keys::KeysCommand),
    /// Show the audit log: who requested which change
    #[command(after_help = "Example:\n  gauntlet audit smol_v1")]
    Audit(keys::AuditArgs),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(gauntlet completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    // The platform starts this same program for these jobs.
    let jobs =
        [gauntlet_intake::run_if_child, gauntlet_sandbox::run_if_warden, gauntlet_inference::sizing::answer_if_asked];
    if let Some(code) = jobs.into_iter().find_map(|job| job()) {
        return code;
    }
    let Cli { json, command } = Cli::parse();
    gauntlet_spine::process::main(async |shutdown| {
        let interruption = command.interruption();
        let work = Box::pin(command.run(view::Output { json }, &shutdown));
        match interruption {
            Some(message) => shutdown.run_until_cancelled(work).await.context(message)?,
            None => work.await,
        }
    })
}

impl Command {
    /// The message to print when Ctrl-C cancels this command. It is `None` for commands that handle shutdown
    /// themselves, because they have something to stop or save.
    fn interruption(&self) -> Option<&'static str> {
        match self {
            Self::Run(_)
            | Self::Up(_)
            | Self::JudgeCheck(_)
            | Self::SafetyCheck(_)
            | Self::Serve(_)
            | Self::Stress(_) => None,
            Self::TrainReward(_) | Self::TrainSafety(_) | Self::Compare(_) => {
                Some("interrupted: the same command carries on from here")
            }
            Self::Submit(_) | Self::Watch(_) | Self::Redeploy(_) | Self::Resubmit(_) => {
                Some("interrupted: a submission's stages carry on, and `gauntlet watch ID` follows them")
            }
            _ => Some("interrupted"),
        }
    }

    async fn run(self, out: view::Output, shutdown: &CancellationToken) -> anyhow::Result<()> {
        match self {
            Self::Run(args) => run::run(*args, out, shutdown).await,
            Self::Up(args) => up::up(args, out, shutdown).await,
            Self::JudgeCheck(args) => judge_check::judge_check(args, out, shutdown).await,
            Self::SafetyCheck(args) => safety_check::safety_check(args, out, shutdown).await,
            Self::TrainReward(args) => train::train_reward(args, out).await,
            Self::TrainSafety(args) => train::train_safety(args, out).await,
            Self::Compare(args) => compare::compare(args, out).await,
            Self::Battles(args) => battles::battles(args, out).await,
            Self::Serve(args) => local::serve(args, out, shutdown).await,
            Self::Stress(args) => stress::stress(*args, out, shutdown).await,
            Self::Bench(args) => local::bench(args, out).await,
            Self::Selftest(args) => local::selftest(args, out).await,
            Self::Check(args) => local::check(args, out).await,
            Self::Quantize(args) => local::quantize(args, out).await,
            Self::Rate(args) => rate::rate(args, out).await,
            Self::Submit(args) => submissions::submit(args, out).await,
            Self::List(args) => submissions::list(args, out).await,
            Self::Show(args) => submissions::show(args, out).await,
            Self::Watch(args) => submissions::watch(args, out).await,
            Self::Chat(args) => chat::chat(args, out).await,
            Self::Leaderboard(args) => board::leaderboard(args, out).await,
            Self::Battle(args) => battle::battle(args, out).await,
            Self::Vote(args) => battle::vote(args, out).await,
            Self::Feedback(args) => board::feedback(args, out).await,
            Self::History(args) => board::history(args, out).await,
            Self::ExportVotes(args) => export_votes::export_votes(args, out).await,
            Self::Export(args) => export::export(args, out).await,
            Self::Promote(args) => names::promote(args, out).await,
            Self::Rollback(args) => names::rollback(args, out).await,
            Self::Challenge(args) => names::challenge(args, out).await,
            Self::Signals(args) => names::signals(args, out).await,
            Self::Voters(command) => voters::voters(command, out).await,
            Self::Trainings(command) => trainings::trainings(command, out).await,
            Self::Names(args) => names::names(args, out).await,
            Self::Deactivate(args) => lifecycle::deactivate(args, out).await,
            Self::Redeploy(args) => lifecycle::redeploy(args, out).await,
            Self::Resubmit(args) => lifecycle::resubmit(args, out).await,
            Self::Pin(args) => lifecycle::pin(args, true, out).await,
            Self::Unpin(args) => lifecycle::pin(args, false, out).await,
            Self::Teardown(args) => lifecycle::teardown(args, out).await,
            Self::Collect(args) => collect::collect(args, out).await,
            Self::Campaign(args) => campaign::campaign(args, out).await,
            Self::Keys(command) => keys::keys(command, out).await,
            Self::Audit(args) => keys::audit(args, out).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "gauntlet", &mut script);
                let script = String::from_utf8(script)?;
                out.print(|| serde_json::json!({"script": script}), || script.clone())
            }
        }
    }
}
