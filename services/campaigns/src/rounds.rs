//! When a round starts, and its three stages: its entries are seated, raced and scored.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::*;
use gauntlet_spine::streams::Reporter;
use gauntlet_spine::trace;
use gauntlet_workflow::{Detail, StageError, Staged, detail, timeline};
use tonic::Status;
use tracing::Instrument;

use crate::entries::{pass, settle};
use crate::error::Error;
use crate::spec::MAX_SEATS;
use crate::track::Track;
use crate::worker::RunsStages;

const MAX_VOID_RACES: u32 = 3;
const VOID_RACES: &str = "void_races";
const POLL_INTERVAL: Duration = Duration::from_secs(2);

impl Track {
    pub async fn start_rounds_when_due(&self) {
        let mut changes = self.entries.changed.listen();
        loop {
            if let Err(status) = self.start_due_rounds().await {
                tracing::warn!(cause = status.message(), "cannot start a round yet");
            }
            changes.wait(POLL_INTERVAL).await;
        }
    }

    async fn start_due_rounds(&self) -> Result<(), Status> {
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for entry in self.entries.with_status(EntryStatus::Queued.into()).await? {
            queues.entry(entry.campaign.clone()).or_default().push(entry);
        }
        for (id, queue) in queues {
            let campaign = self.campaigns.find(&id).await?;
            let (is_closed, spec) = (campaign.status() == CampaignStatus::Closed, campaign.spec.unwrap_or_default());
            // An entry whose last round was lost to a platform fault does not wait again.
            let has_waited = |entry: &Entry| {
                let queued =
                    entry.stage().and_then(|stage| SystemTime::try_from(stage.start_time?).ok()?.elapsed().ok());
                entry.lost_rounds > 0 || queued.is_some_and(|time| time.as_secs() >= spec.round_wait_seconds().into())
            };
            let is_due = is_closed || queue.len() >= spec.round_entries() as usize || queue.iter().any(has_waited);
            if is_due && self.round_under_way(&id).await?.is_none() {
                self.start_round(&id).instrument(trace::resume("start round", "")).await?;
            }
        }
        Ok(())
    }

    pub async fn start_round(&self, campaign: &str) -> Result<Round, Status> {
        let _seating = self.seating.hold().await.map_err(Error::from)?;
        if let Some(round) = self.round_under_way(&self.campaigns.find(campaign).await?.id).await? {
            return Err(Error::NotNow(format!("{} is under way", round.id)).into());
        }
        let queued = self
            .entries
            .with_status(EntryStatus::Queued.into())
            .await?
            .into_iter()
            .filter(|entry| entry.campaign == campaign);
        let entry_ids = Vec::from_iter(queued.take(MAX_SEATS).map(|entry| entry.id));
        if entry_ids.is_empty() {
            return Err(Error::NotNow(format!("no entry of {campaign} is queued")).into());
        }
        let leader_id = self.leader_of(campaign).await?;
        let round = Round {
            campaign: campaign.into(),
            ordinal: self.rounds.under(campaign).await?.len() as u32 + 1,
            entry_ids,
            leader_id,
            seed: rand::random(),
            timeline: [StageName::Seated, StageName::Racing, StageName::Scored].map(timeline::waiting).into(),
            trace_id: trace::current_id(),
            ..Round::default()
        };
        let created = self.rounds.create(campaign, None, &trace::current(), |id| Round { id, ..round.clone() }).await;
        Ok(created.map_err(Error::from)?)
    }
}

impl RunsStages for Round {
    async fn run(&mut self, track: &Track, stage: StageName, reporter: &Reporter) -> Result<Detail, StageError> {
        let everyone =
            Vec::from_iter(self.entry_ids.iter().chain([&self.leader_id]).filter(|id| !id.is_empty()).cloned());
        if stage == StageName::Racing {
            return race(self, &everyone, track, reporter).await;
        }
        for id in &everyone {
            let change = |entry: &mut Entry| {
                if stage == StageName::Seated {
                    seat(entry, self)
                } else {
                    score(entry, self)
                }
                Ok(())
            };
            track.entries.overrule(id, change).await?;
        }
        Ok(detail([("entries", self.entry_ids.len().to_string())]))
    }

    /// The race alone may fail for good, and its entries are then queued again. The other stages only write records.
    fn conclude(&mut self, stage: StageName, failure: Option<StageError>) {
        if failure.is_some() && stage != StageName::Racing {
            timeline::reopen(self, |own| own.name() == stage);
        }
    }
}

async fn race(
    round: &mut Round,
    everyone: &[String],
    track: &Track,
    reporter: &Reporter,
) -> Result<Detail, StageError> {
    let Campaign { spec, baseline, .. } = track.campaigns.find(&round.campaign).await?;
    let mut request = RunRaceRequest {
        campaign: spec,
        baseline: baseline.and_then(|build| build.image),
        seed: round.seed,
        entries: BTreeMap::new(),
        leader_id: round.leader_id.clone(),
        challenger_ids: round.entry_ids.clone(),
    };
    for id in everyone {
        request
            .entries
            .insert(id.clone(), track.entries.find(id).await?.build.and_then(|build| build.image).unwrap_or_default());
    }
    let race = track.race(request, reporter).await.map_err(StageError::platform)?;
    if race.void.is_empty() {
        let race = round.race.insert(race);
        return Ok(detail([
            ("machine", race.machine.clone()),
            ("other_processor_share", format!("{:.2}", race.other_processor_share)),
        ]));
    }
    let count = timeline::current(round).expect("it is racing").detail.entry(VOID_RACES.into()).or_default();
    let voids = count.parse().unwrap_or(0) + 1;
    *count = voids.to_string();
    // The same prompts could void the next race in the same way.
    round.seed = rand::random();
    let cause = format!("the race is void: {}", race.void);
    Err(if voids < MAX_VOID_RACES { StageError::Platform(cause) } else { StageError::Submission(cause) })
}

fn seat(entry: &mut Entry, round: &Round) {
    if entry.status() == EntryStatus::Queued {
        pass(entry, Detail::new());
        pass(entry, detail([("round", round.id.clone()), ("ordinal", round.ordinal.to_string())]));
        timeline::begin(entry);
        entry.set_status(EntryStatus::Seated);
        entry.round_id.clone_from(&round.id);
    }
}

fn score(entry: &mut Entry, round: &Round) {
    let result = round.race.iter().flat_map(|race| &race.results).find(|result| result.entry_id == entry.id);
    match (entry.status(), result) {
        (EntryStatus::Seated, Some(result)) if result.disqualified.is_empty() => {
            let figure = |value: f64| format!("{value:+.3}");
            pass(
                entry,
                detail([
                    ("score", figure(result.score())),
                    ("lower", figure(result.lower())),
                    ("upper", figure(result.upper())),
                ]),
            );
            entry.result = Some(result.clone());
            settle(entry, EntryStatus::Scored, String::new());
        }
        (EntryStatus::Seated | EntryStatus::Scored, Some(result)) if !result.disqualified.is_empty() => {
            timeline::current(entry).into_iter().for_each(|stage| timeline::end(stage, StageState::Failed));
            (entry.result, entry.round_id) = (Some(result.clone()), round.id.clone());
            settle(entry, EntryStatus::Disqualified, result.disqualified.clone());
        }
        (EntryStatus::Seated, None) => {
            let logs = round
                .timeline
                .iter()
                .filter(|stage| stage.name() == StageName::Racing)
                .flat_map(|stage| stage.log.last());
            let cause = format!("{} was lost, at {}", round.id, String::from_iter(logs.map(String::as_str)));
            entry.lost_rounds += 1;
            timeline::current(entry).into_iter().for_each(|stage| stage.log.push(cause.clone()));
            if entry.lost_rounds > 1 {
                return settle(entry, EntryStatus::InfrastructureFailure, cause);
            }
            timeline::cancel_the_rest(entry);
            timeline::reopen(entry, |stage| {
                [StageName::Queued, StageName::Seated, StageName::Scored].contains(&stage.name())
            });
            timeline::begin(entry);
            entry.set_status(EntryStatus::Queued);
        }
        _ => {}
    }
}
