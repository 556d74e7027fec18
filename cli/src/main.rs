//! The `gauntlet` binary: the client commands, and every service in one process.

mod commands;
mod platform;
mod quantization_args;
mod spec_args;
mod stress_args;
mod view;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{battle, board, campaign, chat, client, judge_check, keys, lifecycle, local, rate, run, stress};

/// Validate, quantize, deploy, stress-test and rank chat models, from one submission.
#[derive(Parser)]
#[command(name = "gauntlet", version, max_term_width = 120)]
#[command(
    after_help = "Example:\n  gauntlet run HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct"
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
    /// Take models through the whole pipeline, hold battles, and print the leaderboard
    #[command(after_help = "Example:\n  gauntlet run HuggingFaceTB/SmolLM2-135M-Instruct ./my-fine-tune --battles 40")]
    Run(Box<run::RunArgs>),
    /// Start every service and the web console behind one port
    #[command(after_help = "Example:\n  gauntlet up --listen 127.0.0.1:7070")]
    Up(run::UpArgs),
    /// Say whether a model can be served, without downloading its weights
    #[command(after_help = "Example:\n  gauntlet check HuggingFaceTB/SmolLM2-135M-Instruct")]
    Check(local::CheckArgs),
    /// Quantize a model, measure what it lost, and write the artifact to a folder if it passes
    #[command(
        after_help = "Example:\n  gauntlet quantize HuggingFaceTB/SmolLM2-135M-Instruct --profile int8 --out smol-int8"
    )]
    Quantize(local::QuantizeArgs),
    /// Serve one replica alone: gRPC, OpenAI's routes and /health on one port
    #[command(after_help = "Example:\n  gauntlet serve HuggingFaceTB/SmolLM2-135M-Instruct --profile int8")]
    Serve(gauntlet_inference::ServeArgs),
    /// Time each phase of a chat, beside what this machine's memory and arithmetic allow
    #[command(
        after_help = "Example:\n  gauntlet bench HuggingFaceTB/SmolLM2-135M-Instruct --reward-model cross-encoder/ms-marco-MiniLM-L6-v2"
    )]
    Bench(gauntlet_inference::bench::BenchArgs),
    /// Compare a device's results with the CPU's, for every operation and architecture
    #[command(after_help = "Example:\n  gauntlet selftest --device cuda")]
    Selftest(gauntlet_inference::selftest::SelftestArgs),
    /// Measure a server under load: ours, or any with OpenAI's API
    #[command(
        after_help = "Examples:\n  gauntlet stress http://127.0.0.1:8000 --concurrency 1,8 --out report.html\n  \
        gauntlet stress grpc://127.0.0.1:7070 --model smol_v1 --api chat --kind search --load 50 --price-per-hour 0.1"
    )]
    Stress(Box<stress::StressArgs>),
    /// Rate models from a file of votes
    #[command(after_help = "Example:\n  gauntlet rate votes.csv --matrix --export ratings.csv")]
    Rate(rate::RateArgs),
    /// Measure how often a judge agrees with people's votes, beside "longer wins" and chance
    #[command(after_help = "Example:\n  gauntlet judge-check votes.csv --pairs pairs.jsonl --judge ./my-reward-model")]
    JudgeCheck(judge_check::JudgeCheckArgs),
    /// Submit a model to a running platform, and wait for its validation
    #[command(
        after_help = "Example:\n  gauntlet submit HuggingFaceTB/SmolLM2-135M-Instruct --name smol --temperature 0.7 --watch"
    )]
    Submit(client::SubmitArgs),
    /// List the submissions
    #[command(after_help = "Example:\n  gauntlet list --json")]
    List(client::ListArgs),
    /// Show a submission: its timeline, size, latency profile, battles and rating
    #[command(after_help = "Example:\n  gauntlet show smol_v1")]
    Show(client::SubmissionArgs),
    /// Follow a submission until its stages are done
    #[command(after_help = "Example:\n  gauntlet watch smol_v1")]
    Watch(client::SubmissionArgs),
    /// Talk to a live submission
    #[command(after_help = "Example:\n  gauntlet chat smol_v1 'Why is the sky blue?' --candidates")]
    Chat(chat::ChatArgs),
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
    /// Write people's rated votes with their replies, for `rate` and `judge-check`
    #[command(after_help = "Example:\n  gauntlet export-votes votes.csv")]
    ExportVotes(board::ExportVotesArgs),
    /// Take a submission out of battles. It is torn down after the grace period
    #[command(after_help = "Example:\n  gauntlet deactivate smol_v1 --cause 'v2 replaces it'")]
    Deactivate(lifecycle::ChangeArgs),
    /// Make a submission live again, and run any stage that has not succeeded
    #[command(after_help = "Example:\n  gauntlet redeploy smol_v1 --watch")]
    Redeploy(lifecycle::RedeployArgs),
    /// Submit a submission's next version. What is not given stays as it was, in place of the defaults below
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
    Collect(client::CollectArgs),
    /// Race patches to an inference engine against its baseline
    #[command(
        after_help = "Example:\n  gauntlet campaign create cpu.toml\n  gauntlet campaign submit cpu faster.patch --watch"
    )]
    Campaign(campaign::CampaignArgs),
    /// Make, list and revoke API keys
    #[command(subcommand, after_help = "Example:\n  export GAUNTLET_API_KEY=$(gauntlet keys create ops --role admin)")]
    Keys(keys::KeysCommand),
    /// List who asked for which change
    #[command(after_help = "Example:\n  gauntlet audit smol_v1")]
    Audit(keys::AuditArgs),
    /// Print the script that completes these commands in a shell
    #[command(after_help = "Example:\n  source <(gauntlet completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    if let Some(code) = gauntlet_intake::run_if_child().or_else(gauntlet_sandbox::run_if_warden) {
        return code;
    }
    let Cli { json, command } = Cli::parse();
    let out = view::Output { json };
    gauntlet_spine::process::main(async |shutdown| match command {
        Command::Run(args) => run::run(*args, out, &shutdown).await,
        Command::Up(args) => run::up(args, out, &shutdown).await,
        Command::JudgeCheck(args) => judge_check::judge_check(args, out, &shutdown).await,
        Command::Serve(args) => local::serve(args, out, &shutdown).await,
        Command::Stress(args) => stress::stress(*args, out, &shutdown).await,
        Command::Bench(args) => commands::until(&shutdown, local::bench(args, out)).await,
        Command::Selftest(args) => commands::until(&shutdown, local::selftest(args, out)).await,
        Command::Check(args) => commands::until(&shutdown, local::check(args, out)).await,
        Command::Quantize(args) => commands::until(&shutdown, local::quantize(args, out)).await,
        Command::Rate(args) => commands::until(&shutdown, rate::rate(args, out)).await,
        Command::Submit(args) => commands::until(&shutdown, client::submit(args, out)).await,
        Command::List(args) => commands::until(&shutdown, client::list(args, out)).await,
        Command::Show(args) => commands::until(&shutdown, client::show(args, out)).await,
        Command::Watch(args) => commands::until(&shutdown, client::watch(args, out)).await,
        Command::Chat(args) => commands::until(&shutdown, chat::chat(args, out)).await,
        Command::Leaderboard(args) => commands::until(&shutdown, board::leaderboard(args, out)).await,
        Command::Battle(args) => commands::until(&shutdown, battle::battle(args, out)).await,
        Command::Vote(args) => commands::until(&shutdown, battle::vote(args, out)).await,
        Command::Feedback(args) => commands::until(&shutdown, board::feedback(args, out)).await,
        Command::History(args) => commands::until(&shutdown, board::history(args, out)).await,
        Command::ExportVotes(args) => commands::until(&shutdown, board::export_votes(args, out)).await,
        Command::Deactivate(args) => commands::until(&shutdown, lifecycle::deactivate(args, out)).await,
        Command::Redeploy(args) => commands::until(&shutdown, lifecycle::redeploy(args, out)).await,
        Command::Resubmit(args) => commands::until(&shutdown, lifecycle::resubmit(args, out)).await,
        Command::Pin(args) => commands::until(&shutdown, lifecycle::pin(args, true, out)).await,
        Command::Unpin(args) => commands::until(&shutdown, lifecycle::pin(args, false, out)).await,
        Command::Teardown(args) => commands::until(&shutdown, lifecycle::teardown(args, out)).await,
        Command::Collect(args) => commands::until(&shutdown, client::collect(args, out)).await,
        Command::Campaign(args) => commands::until(&shutdown, campaign::campaign(args, out)).await,
        Command::Keys(command) => commands::until(&shutdown, keys::keys(command, out)).await,
        Command::Audit(args) => commands::until(&shutdown, keys::audit(args, out)).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gauntlet", &mut script);
            let script = String::from_utf8(script)?;
            out.print(|| serde_json::json!({"script": script}), || script.clone())
        }
    })
}
