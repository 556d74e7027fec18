//! Battles that people decide. Until the vote, no reply, id or error that this module returns reveals a side.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures::future::join;
use gauntlet_proto::HUMAN_BOARD;
use gauntlet_proto::v1::*;
use gauntlet_requests::blinding::{Names, without_reasoning, without_thoughts};
use gauntlet_requests::conversations;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::{client, names, now_millis};
use gauntlet_stats::{Lottery, Prospects};
use tokio::sync::Mutex;
use tokio::time::timeout_at;
use tonic::{Code, Response, Status};

use crate::fits::{Coverage, RatingMethod};
use crate::store::{Log, unavailable};
use crate::voters::identity;
use crate::{Shared, excerpt};

/// The pool is reused for this long. Ratings move slowly, so a new fit for each battle would not be worth its cost.
const POOL_LIFETIME: Duration = Duration::from_secs(1);
/// How long an endpoint that is rate-limited sits out before it is tried again.
const RATE_LIMIT_COOLDOWN: Duration = Duration::from_secs(10);
const KEPT_CONVERSATION_BYTES: usize = 64 << 10;

/// The entries that can battle, and each pair's chance of being drawn.
struct Pool {
    entries: Vec<Arc<Submission>>,
    lottery: Lottery,
    made: Instant,
}

pub struct HumanBattles {
    shared: Arc<Shared>,
    reply_deadline: Duration,
    pool: Mutex<Option<Arc<Pool>>>,
    cooldown_ends: Mutex<HashMap<String, Instant>>,
}

impl HumanBattles {
    pub fn new(shared: Arc<Shared>, reply_deadline: Duration) -> Self {
        Self { shared, reply_deadline, pool: Mutex::default(), cooldown_ends: Mutex::default() }
    }

    pub async fn battle(&self, caller: &Caller, request: CreateBattleRequest) -> Result<BlindBattle, Status> {
        let (mut chat, name) = (request.conversation.unwrap_or_default(), request.name.to_ascii_lowercase());
        let user = Some(std::mem::take(&mut chat.user)).filter(|_| request.user.is_empty()).unwrap_or(request.user);
        let voter = identity::voter(&self.shared.store, caller, &user)?;
        // A bad conversation must be refused here, or it would count as both sides' failure.
        conversations::check_shared(&chat)?;
        let drawn = if name.is_empty() { self.any_two().await? } else { self.for_name(&name, &user).await? };
        let entries = drawn.each_ref().map(|entry| &**entry);
        let (Ok(left), Ok(right)) = join(self.ask(&entries[0].id, &chat), self.ask(&entries[1].id, &chat)).await else {
            self.pool.lock().await.take();
            return Err(Status::unavailable("a side is no longer live, or the platform cannot reach it; try again"));
        };
        for (entry, answer) in entries.iter().zip([&left, &right]) {
            let is_endpoint = entry.spec.as_ref().is_some_and(|spec| spec.endpoint.is_some());
            if is_endpoint && answer.as_ref().is_err_and(|status| status.code() == Code::ResourceExhausted) {
                self.cooldown_ends.lock().await.insert(entry.id.clone(), Instant::now() + RATE_LIMIT_COOLDOWN);
                self.pool.lock().await.take();
                return Err(Status::unavailable("a side's server is rate-limited; try again"));
            }
        }

        let outcome = match (&left, &right) {
            (Ok(_), Ok(_)) => Outcome::Unspecified,
            (Ok(_), Err(status)) if is_own_fault(status) => Outcome::Left,
            (Err(status), Ok(_)) if is_own_fault(status) => Outcome::Right,
            _ => Outcome::Void,
        };
        let names = Names::of(entries).apart_from_the_persona(&chat);
        let battle = Battle {
            id: format!("{:032x}", rand::random::<u128>()),
            time: Some(SystemTime::now().into()),
            last_turn: excerpt::last_turn(&chat),
            chat: Some(excerpt::abridged(chat, KEPT_CONVERSATION_BYTES)),
            left: Some(side(entries[0], left, &names)),
            right: Some(side(entries[1], right, &names)),
            outcome: outcome.into(),
            name,
            ..Battle::default()
        };
        let battle = [identity::attribute(battle, voter)];
        self.shared.store.add(Log::HumanBattles, &battle).await.map_err(unavailable)?;
        if outcome != Outcome::Unspecified {
            self.pool.lock().await.take();
            self.shared.store.add(Log::HumanVotes, &battle).await.map_err(unavailable)?;
            return Err(Status::aborted(
                "a side failed or missed the deadline, so there is no vote; ask for another battle",
            ));
        }
        let [left_reply, right_reply] = battle[0].sides().map(|side| side.reply.clone());
        Ok(BlindBattle { id: battle[0].id.clone(), left_reply, right_reply })
    }

    async fn any_two(&self) -> Result<[Arc<Submission>; 2], Status> {
        let pool = self.pool().await?;
        Ok(pool.lottery.draw(&mut rand::rng()).map(|index| pool.entries[index].clone()))
    }

    /// Returns a name's champion and the user's challenger, in random order.
    async fn for_name(&self, id: &str, user: &str) -> Result<[Arc<Submission>; 2], Status> {
        let name =
            self.shared.intake.clone().get_name(GetNameRequest { id: id.into(), brief: true }).await?.into_inner();
        self.shared.roster.catch_up().await?;
        let (user, live) = (
            if user.is_empty() { rand::random::<[u8; 8]>().into() } else { Vec::from(user) },
            self.shared.roster.live(),
        );
        let find = |id: &str| live.iter().find(|entry| entry.id == id).cloned();
        let (champion, challenger) = find(&name.champion)
            .zip(names::challenger_of(&name, &user).and_then(find))
            .ok_or_else(|| Status::failed_precondition(format!("name: {id} has no challenger that reaches people")))?;
        Ok(if rand::random() { [champion, challenger] } else { [challenger, champion] })
    }

    /// The outer error means that the platform could not reach the entry. The inner result is the entry's answer.
    async fn ask(&self, id: &str, chat: &ChatRequest) -> Result<Result<ChatResponse, Status>, Status> {
        let (deadline, end) = (self.reply_deadline, tokio::time::Instant::now() + self.reply_deadline);
        let replica = match timeout_at(end, self.shared.replicas.ready(id, deadline)).await {
            Ok(Err(cannot_start)) if cannot_start.code() == Code::Aborted => return Ok(Err(cannot_start)),
            Ok(found) => found?,
            Err(_) => return Err(Status::unavailable(format!("the replica of {id} was not ready in time"))),
        };
        let once = async || replica.inference().chat(client::within(deadline, chat.clone())).await;
        let twice = async { if let Ok(answer) = once().await { Ok(answer) } else { once().await } };
        match timeout_at(end, twice).await {
            Ok(Err(status)) if client::never_connected(&status) => Err(status),
            Ok(answer) => Ok(answer.map(Response::into_inner)),
            Err(_) => Ok(Err(Status::deadline_exceeded(format!("no reply within {} s", deadline.as_secs_f64())))),
        }
    }

    async fn pool(&self) -> Result<Arc<Pool>, Status> {
        let mut kept = self.pool.lock().await;
        if let Some(pool) = kept.as_ref().filter(|pool| pool.made.elapsed() < POOL_LIFETIME) {
            return Ok(pool.clone());
        }
        self.shared.catch_up().await?;
        let fit = self.shared.fits.get(&RatingMethod::plain(HUMAN_BOARD), Coverage::Most).await?;
        let mut entries = self.shared.roster.live();
        entries.retain(|entry| !self.shared.screen.is_below_floor(entry));
        let mut cooldown_ends = self.cooldown_ends.lock().await;
        cooldown_ends.retain(|_, end| *end > Instant::now());
        entries.retain(|entry| !cooldown_ends.contains_key(&entry.id));
        self.shared
            .ledger
            .read(HUMAN_BOARD, |board| entries.retain(|entry| !board.reliability.is_paused(&entry.id, now_millis())));
        let worse = self.shared.screen.found_worse(&self.shared.ledger, &entries);
        entries.retain(|entry| !worse.contains(&entry.id));
        let ratings = self
            .shared
            .ledger
            .read(HUMAN_BOARD, |board| fit.among_live(&board.tally, entries.iter().map(|entry| entry.id.as_str())));
        *kept =
            Prospects::new(&ratings).lottery().map(|lottery| Arc::new(Pool { entries, lottery, made: Instant::now() }));
        kept.clone().ok_or_else(|| {
            let floor = self
                .shared
                .screen
                .safety_floor
                .map(|floor| format!(", with a measured safety score of at least {floor}"));
            Status::failed_precondition(format!(
                "a battle needs two live submissions that are not paused or rate-limited{}",
                floor.unwrap_or_default()
            ))
        })
    }
}

/// A replica that was lost, is overloaded or cannot start is the platform's fault.
fn is_own_fault(status: &Status) -> bool {
    !client::is_transient(status) && status.code() != Code::Aborted
}

fn side(entry: &Submission, answer: Result<ChatResponse, Status>, names: &Names) -> BattleSide {
    let developer = entry.spec.as_ref().map(|spec| spec.developer.clone()).unwrap_or_default();
    let side = BattleSide { submission_id: entry.id.clone(), developer, ..BattleSide::default() };
    match answer {
        Ok(response) => BattleSide {
            reply: names.mask(without_reasoning(&response.reply)),
            finish_reason: response.finish_reason().into(),
            candidates: without_thoughts(response.candidates),
            ..side
        },
        Err(status) => BattleSide { error: format!("{}: {}", status.code(), status.message()), ..side },
    }
}
