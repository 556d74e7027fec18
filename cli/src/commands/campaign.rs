//! `gauntlet campaign`: the engine track.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use gauntlet_proto::v1::*;
use gauntlet_proto::{json, paging};
use gauntlet_spine::client::{self, Channel};
use serde_json::json;

use super::server::ServerArgs;
use crate::view::progress::Bars;
use crate::view::{Output, campaign as view};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
const PIECE_BYTES: usize = 1 << 20;
/// The most that is read of a patch file. It is far above the server's limit, so that the server reports the error.
const MAX_FILE_BYTES: u64 = 60 << 20;

#[derive(clap::Args)]
#[command(mut_arg("server", |server| server.global(true)))]
pub struct CampaignArgs {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Create a campaign from its TOML file, and wait until its baseline is built
    #[command(after_help = "Example:\n  gauntlet campaign create examples/engine-track/campaign.toml")]
    Create {
        file: PathBuf,
        /// Conversations to build the races' prompts from, replacing workload.passages in the TOML file
        #[arg(long, value_name = "FILE")]
        prompts: Option<PathBuf>,
    },
    /// List the campaigns
    #[command(after_help = "Example:\n  gauntlet campaign list")]
    List,
    /// Show a campaign with its standings, an entry with its stages, or a round
    #[command(after_help = "Example:\n  gauntlet campaign show cpu_e3 --log")]
    Show {
        /// The id of a campaign, an entry or a round, such as cpu, cpu_e3 or cpu_r1
        id: String,
        /// Print the build log of the entry, or of the campaign's baseline
        #[arg(long)]
        log: bool,
        /// First wait until the entry or round has its final result
        #[arg(long)]
        watch: bool,
    },
    /// Submit a patch, and wait until it has passed the gates
    #[command(after_help = "Example:\n  git diff > faster.patch\n  gauntlet campaign submit cpu faster.patch --watch")]
    Submit(SubmitArgs),
    /// Race the queued entries now, and wait for the result
    #[command(after_help = "Example:\n  gauntlet campaign round cpu")]
    Round { campaign: String },
    /// Stop accepting patches. Those already accepted are still raced
    #[command(after_help = "Example:\n  gauntlet campaign close cpu")]
    Close { campaign: String },
}

#[derive(clap::Args)]
struct SubmitArgs {
    campaign: String,
    /// The patch file: the output of `git diff` against the campaign's commit
    patch: PathBuf,
    /// A one-line description of the patch [default: the file's name]
    #[arg(long)]
    title: Option<String>,
    /// The submitter's name. With a developer's API key, the key's name is used instead [default: $USER]
    #[arg(long, value_name = "NAME")]
    submitter: Option<String>,
    /// Send only the patch's hash, to reserve its place in the queue. Repeat without this flag to upload it
    #[arg(long, conflicts_with = "watch")]
    commit_only: bool,
    /// Wait until the entry has its final result
    #[arg(long)]
    watch: bool,
}

pub async fn campaign(CampaignArgs { command, server }: CampaignArgs, out: Output) -> anyhow::Result<()> {
    let run = async |gateway: &Channel| match command {
        Command::Create { file, prompts } => create(gateway, read_spec(&file, prompts.as_deref())?, out).await,
        Command::List => list(gateway, out).await,
        Command::Show { id, log, watch } => match id.rsplit_once('_').map(|(_, number)| number) {
            Some(number) if number.starts_with('r') => show_round(gateway, &id, watch, out).await,
            Some(_) => {
                let entry = follow_entry(gateway, &id, |_| !watch).await?;
                if log { print_log(entry.build, out) } else { print_entry(gateway, &entry, out).await }
            }
            None if log => print_log(get_campaign(gateway, &id).await?.baseline, out),
            None => show_campaign(gateway, &id, out).await,
        },
        Command::Submit(args) => submit(gateway, args, out).await,
        Command::Round { campaign } => start_round(gateway, campaign, out).await,
        Command::Close { campaign } => {
            let campaign =
                gateway.campaigns().close_campaign(CloseCampaignRequest { id: campaign }).await?.into_inner();
            out.print(|| json::to_value(&campaign), || format!("{}: {}", campaign.id, campaign.status()))
        }
    };
    server.call(run).await
}

/// Reads a campaign's file. A path in it may begin with `$VARIABLE`, or be relative to the file's folder.
fn read_spec(file: &Path, prompts: Option<&Path>) -> anyhow::Result<CampaignSpec> {
    let mut spec: CampaignSpec = gauntlet_datafiles::documents::read(file)?;
    if let Some(prompts) = prompts {
        spec.workload.get_or_insert_default().passages =
            gauntlet_datafiles::conversations::passages(prompts)?.print_warnings();
    }
    let engine = spec.engine.get_or_insert_default();
    for path in
        engine.toolchains.iter_mut().chain([&mut engine.repository, &mut spec.model]).filter(|path| !path.is_empty())
    {
        if let Some(name) = path.strip_prefix('$').and_then(|rest| rest.split('/').next()) {
            let value = std::env::var(name).with_context(|| format!("{}: ${name}", file.display()))?;
            *path = value + &path[1 + name.len()..];
        }
        if let Ok(whole) = file.with_file_name("").join(&path).canonicalize() {
            *path = whole.display().to_string();
        }
    }
    Ok(spec)
}

/// Polls `fetch` and shows the timeline's progress, until `fetch` returns true with the record.
async fn follow<T>(
    id: &str,
    fetch: impl AsyncFn() -> anyhow::Result<(T, bool)>,
    timeline: fn(&T) -> &[Stage],
) -> anyhow::Result<T> {
    let (mut record, mut is_enough) = fetch().await?;
    let mut bar = Bars::listing_every_stage().submission(id);
    while !is_enough {
        tokio::time::sleep(POLL_INTERVAL).await;
        (record, is_enough) = fetch().await?;
        bar.update_stages(id, timeline(&record), []);
    }
    Ok(record)
}

async fn get_campaign(gateway: &Channel, id: &str) -> anyhow::Result<Campaign> {
    Ok(gateway.campaigns().get_campaign(GetCampaignRequest { id: id.into() }).await?.into_inner())
}

async fn create(gateway: &Channel, spec: CampaignSpec, out: Output) -> anyhow::Result<()> {
    let id = gateway.campaigns().create_campaign(CreateCampaignRequest { spec: Some(spec) }).await?.into_inner().id;
    let fetch =
        async || get_campaign(gateway, &id).await.map(|it| (it.clone(), it.status() != CampaignStatus::Preparing));
    let campaign = follow(&id, fetch, |campaign| &campaign.timeline).await?;
    out.print(|| json::to_value(&campaign), || format!("{id}: {}", campaign.status()))?;
    ensure!(
        campaign.status() != CampaignStatus::Failed,
        "{}{}",
        campaign.cause,
        view::log_hint(&id, &campaign.baseline)
    );
    Ok(())
}

async fn list(gateway: &Channel, out: Output) -> anyhow::Result<()> {
    let page = async |page_token| {
        let page =
            gateway.campaigns().list_campaigns(ListCampaignsRequest { page_size: 0, page_token }).await?.into_inner();
        Ok((page.campaigns, page.next_page_token))
    };
    let all = paging::all(page).await?;
    out.print(|| json!({"campaigns": Vec::from_iter(all.iter().map(json::to_value))}), || view::list(&all))
}

async fn standings(gateway: &Channel, campaign: &str) -> anyhow::Result<CampaignStandings> {
    Ok(gateway
        .standings()
        .get_campaign_standings(GetCampaignStandingsRequest { campaign: campaign.into() })
        .await?
        .into_inner())
}

async fn entries(gateway: &Channel, campaign: &str) -> anyhow::Result<Vec<Entry>> {
    let page = async |page_token| {
        let request = ListEntriesRequest { campaign: campaign.into(), page_size: paging::MAX_PAGE_SIZE, page_token };
        let page = gateway.campaigns().list_entries(request).await?.into_inner();
        Ok((page.entries, page.next_page_token))
    };
    Ok(paging::all(page).await?)
}

async fn show_campaign(gateway: &Channel, id: &str, out: Output) -> anyhow::Result<()> {
    let (campaign, standings) = (get_campaign(gateway, id).await?, standings(gateway, id).await?);
    let (entries, rounds) = (entries(gateway, id).await?, client::rounds(&gateway.campaigns(), id).await?);
    let as_json = || {
        let mut value = json::to_value(&campaign);
        value["standings"] = json::to_value(&standings);
        value["entries"] = entries.iter().map(json::to_value).collect();
        value["rounds"] = rounds.iter().map(json::to_value).collect();
        value
    };
    out.print(as_json, || view::campaign(&campaign, &standings, &entries, &rounds))
}

async fn start_round(gateway: &Channel, campaign: String, out: Output) -> anyhow::Result<()> {
    let round = gateway.campaigns().start_round(StartRoundRequest { campaign }).await?.into_inner();
    for entry in entries(gateway, &round.campaign).await? {
        if matches!(entry.status(), EntryStatus::Pending | EntryStatus::Queued) && !round.entry_ids.contains(&entry.id)
        {
            eprintln!("note: {} is not in this round, and waits for the next ({})", entry.id, view::outcome(&entry));
        }
    }
    show_round(gateway, &round.id, true, out).await
}

async fn get_round(gateway: &Channel, id: &str) -> anyhow::Result<Round> {
    Ok(gateway.campaigns().get_round(GetRoundRequest { id: id.into() }).await?.into_inner())
}

async fn show_round(gateway: &Channel, id: &str, to_the_end: bool, out: Output) -> anyhow::Result<()> {
    let fetch = async || {
        let round = get_round(gateway, id).await?;
        let is_enough = !to_the_end || round.timeline.iter().all(Stage::is_finished);
        Ok((round, is_enough))
    };
    let round = follow(id, fetch, |round| &round.timeline).await?;
    let leader = standings(gateway, &round.campaign).await?.leader_id;
    out.print(|| json::to_value(&round), || view::round(&round, &leader))?;
    ensure!(!to_the_end || round.race.is_some(), "{id} ended with no valid race, through no fault of its entries");
    Ok(())
}

async fn follow_entry(gateway: &Channel, id: &str, enough: impl Fn(&Entry) -> bool) -> anyhow::Result<Entry> {
    let fetch = async || {
        let mut entry = gateway.campaigns().get_entry(GetEntryRequest { id: id.into() }).await?.into_inner();
        let is_enough = entry.settle_seconds.is_some() || enough(&entry);
        // A race takes minutes, and only its round knows how far it is.
        if !is_enough && entry.status() == EntryStatus::Seated {
            let stages = get_round(gateway, &entry.round_id).await?.timeline;
            let scoring = entry.timeline.iter_mut().find(|stage| !stage.is_finished());
            scoring.into_iter().for_each(|it| it.progress = stages.iter().find_map(|stage| stage.progress.clone()));
        }
        Ok((entry, is_enough))
    };
    follow(id, fetch, |entry| &entry.timeline).await
}

async fn print_entry(gateway: &Channel, entry: &Entry, out: Output) -> anyhow::Result<()> {
    let limits =
        get_campaign(gateway, &entry.campaign).await?.spec.and_then(|spec| spec.thresholds).unwrap_or_default();
    let leads = standings(gateway, &entry.campaign).await?.leader_id == entry.id;
    out.print(|| json::to_value(entry), || view::entry(entry, &limits, leads))
}

fn print_log(build: Option<Build>, out: Output) -> anyhow::Result<()> {
    let build = build.context("--log: there is no build yet, so there is no log")?;
    out.print(|| json::to_value(&build), || build.log.trim_end().into())
}

async fn submit(gateway: &Channel, args: SubmitArgs, out: Output) -> anyhow::Result<()> {
    let mut patch = Vec::new();
    let read = std::fs::File::open(&args.patch).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut patch));
    ensure!(read.with_context(|| args.patch.display().to_string())? > 0, "{} is empty", args.patch.display());
    let submitter = args.submitter.unwrap_or_else(|| std::env::var("USER").unwrap_or_default());
    let title = args.title.unwrap_or_else(|| args.patch.file_name().unwrap_or_default().display().to_string());
    let request = CommitEntryRequest {
        campaign: args.campaign,
        sha256: gauntlet_patch::sha256(&patch),
        submitter: submitter.clone(),
        title,
    };
    let mut entry = gateway.campaigns().commit_entry(request).await?.into_inner();
    if !args.commit_only {
        let piece = |content: &[u8]| UploadPatchRequest {
            id: entry.id.clone(),
            submitter: submitter.clone(),
            content: content.into(),
        };
        gateway
            .campaigns()
            .upload_patch(futures::stream::iter(Vec::from_iter(patch.chunks(PIECE_BYTES).map(piece))))
            .await?;
        let is_through = |entry: &Entry| {
            entry.timeline.iter().any(|stage| stage.name() == StageName::SurfaceOk && stage.is_finished())
        };
        entry = follow_entry(gateway, &entry.id, |entry| !args.watch && is_through(entry)).await?;
    }
    match entry.status() {
        EntryStatus::Scored => print_entry(gateway, &entry, out).await,
        status => {
            out.print(|| json::to_value(&entry), || format!("{}: {status}", entry.id))?;
            ensure!(entry.cause.is_empty(), "{}{}", view::outcome(&entry), view::log_hint(&entry.id, &entry.build));
            match status {
                EntryStatus::Committed => {
                    eprintln!("Keep the file as it is. The same command without --commit-only uploads it.")
                }
                _ => eprintln!("`gauntlet campaign show {} --watch` follows it to its score.", entry.id),
            }
            Ok(())
        }
    }
}
