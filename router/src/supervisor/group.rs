//! The step streams of one replica's loaded ranks. Every rank gets every step, and the first one answers.
//! Lanes each get their own step, and all answer.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::anyhow;
use futures_util::future::{select_all, try_join_all};
use futures_util::{StreamExt, stream};
use pypto_grammar::Vocabulary;
use pypto_proto::{ABSENT_RANK, Description, Residence, Step, StepResult};
use tokio::sync::{mpsc, watch};
use tonic::{Code, Status};

use super::link::{Link, from_status, silence};
use super::pace::{Alarm, StepTimer};
use super::running_time::within;
use crate::engine::{Pace, Report};

/// The ranks' own deadline is this much earlier than ours, because they can tell whom they waited for.
const REPORT_GRACE: Duration = Duration::from_millis(250);

/// What went wrong, and the rank that seems to be the cause, counted within its group.
#[derive(Debug)]
pub struct Fault {
    pub member: usize,
    pub cause: anyhow::Error,
}

impl Fault {
    pub fn of(member: usize) -> impl Fn(anyhow::Error) -> Self {
        move |cause| Self { member, cause }
    }
}

pub struct Group {
    links: Vec<Link>,
    /// What all its ranks can do.
    pub description: Description,
}

impl Group {
    /// Ranks with uneven shards may have room for different numbers of pages. The least holds for all.
    pub fn new(loaded: Vec<(Link, Description)>) -> Self {
        let (links, descriptions): (_, Vec<_>) = loaded.into_iter().unzip();
        let pages = |description: &Description| {
            description.cache_groups.iter().map(|group| group.pages).collect::<Vec<_>>()
        };
        let digest =
            descriptions.iter().fold(0, |sum: u64, description| sum.wrapping_add(description.digest));
        let least = descriptions.into_iter().min_by_key(pages).expect("a group has a rank");
        Self { links, description: Description { digest, ..least } }
    }

    /// Has every rank run `step`, with no other in flight. `slow` is the cause if one takes longer than `limit`.
    pub(super) async fn step(
        &mut self,
        step: Step,
        limit: Duration,
        slow: impl Fn() -> anyhow::Error,
    ) -> Result<Vec<StepResult>, Fault> {
        send(self.links.iter().map(|link| &link.steps), vec![step], limit);
        let answers = self.links.iter_mut().enumerate().map(async |(member, link)| {
            let answer = within(limit + REPORT_GRACE, link.results.next()).await;
            check(member, answer.ok_or_else(|| Fault { member, cause: slow() })?, &slow)
        });
        try_join_all(answers).await
    }

    /// Has every rank move its memory, within the first of `limits`. A rank may be silent for the second.
    pub async fn reside(
        &mut self,
        wanted: Residence,
        (limit, silent): (Duration, Duration),
    ) -> Result<(), Fault> {
        let step = Step { residence: Some(wanted), ..Step::default() };
        send(self.links.iter().map(|link| &link.steps), vec![step], limit);
        let slow = || anyhow!("moving its memory took over {limit:?}; --init-timeout raises the limit");
        let moves = self.links.iter_mut().enumerate().map(async |(member, Link { results, channel, .. })| {
            let moved = async {
                // Steps that were in flight when the run was broken off are answered first.
                while !check(member, results.next().await, slow)?.has_moved {}
                Ok(())
            };
            tokio::select! {
                moved = within(limit + REPORT_GRACE, moved) => moved.unwrap_or_else(|| Err(Fault { member, cause: slow() })),
                () = silence(channel.clone(), silent, drop) => Err(Fault { member, cause: hang(silent) }),
            }
        });
        try_join_all(moves).await.map(drop)
    }

    /// Passes on steps, and reports their results and the replica's pace, until something goes wrong.
    pub async fn run(
        &mut self,
        mut steps: mpsc::UnboundedReceiver<Vec<Step>>,
        vocabulary: &Vocabulary,
        limit: Duration,
        mut report: impl FnMut(Report),
    ) -> Fault {
        let hung = || hang(limit);
        let (note_late, mut late_ranks) = watch::channel(BTreeSet::new());
        let (mut outboxes, mut results, mut silences) = (Vec::new(), stream::SelectAll::new(), Vec::new());
        for (member, link) in self.links.iter_mut().enumerate() {
            outboxes.push(link.steps.clone());
            results.push(
                link.results
                    .by_ref()
                    .map(Some)
                    .chain(stream::iter([None]))
                    .map(move |answer| (member, answer)),
            );
            let note_late = note_late.clone();
            silences.push(Box::pin(silence(link.channel.clone(), limit, move |is_late| {
                note_late.send_if_modified(
                    |late| if is_late { late.insert(member) } else { late.remove(&member) },
                );
            })));
        }
        let mut silences = select_all(silences);
        let (mut timer, mut pace) = (StepTimer::new(limit + REPORT_GRACE), Pace::Advancing);
        let mut answers = vec![VecDeque::new(); self.description.lanes.max(1) as usize];
        let mut unsent = vec![Some(vocabulary); answers.len()];
        loop {
            tokio::select! {
                steps = steps.recv() => {
                    let Some(mut steps) = steps else {
                        return Fault { member: 0, cause: anyhow!("every request fails on it, and so does the server's own") };
                    };
                    steps.iter_mut().zip(&mut unsent).for_each(|(step, unsent)| add_vocabulary(step, unsent));
                    send(outboxes.iter(), steps, limit);
                    timer.step_sent();
                }
                Some((member, answer)) = results.next() => match check(member, answer, hung) {
                    Ok(result) if member < answers.len() => {
                        answers[member].push_back(result);
                        if answers.iter().all(|lane| !lane.is_empty()) {
                            timer.step_answered();
                            report(Report::Settled(answers.iter_mut().filter_map(VecDeque::pop_front).collect()));
                        }
                    }
                    Ok(_) => {}
                    Err(fault) => return fault,
                },
                _ = late_ranks.changed() => {}
                ((), member, _) = &mut silences => return Fault { member, cause: hung() },
                alarm = timer.alarm() => if let Alarm::Hung = alarm {
                    let late = late_ranks.borrow().first().copied();
                    let member = late.or(answers.iter().position(VecDeque::is_empty)).unwrap_or(0);
                    return Fault { member, cause: hung() };
                },
            }
            let now = match late_ranks.borrow().is_empty() {
                false => Pace::Frozen,
                true if timer.is_overdue() => Pace::Overdue,
                true => Pace::Advancing,
            };
            if std::mem::replace(&mut pace, now) != now {
                report(Report::Paced(now));
            }
        }
    }
}

/// Ranks never read the tokenizer. Each gets the router's tokens with the first request that needs them.
fn add_vocabulary(step: &mut Step, unsent: &mut Option<&Vocabulary>) {
    let mut samplings = step.admitted.iter().flat_map(|admission| &admission.sampling);
    let is_needed =
        samplings.any(|sampling| sampling.grammar.is_some() || sampling.thinking_budget.is_some());
    if let Some(vocabulary) = unsent.take_if(|_| is_needed) {
        // A tokenizer that grammars cannot use has had them refused already.
        step.vocabulary = vocabulary.tokens().unwrap_or_default();
    }
}

pub fn hang(limit: Duration) -> anyhow::Error {
    anyhow!("it hung for {limit:?}; --step-timeout raises the limit")
}

/// Sends each rank its own of `steps`, or the only one. A rank that has gone misses it. Its results end too,
/// which is where that is noticed.
fn send<'a>(
    outboxes: impl ExactSizeIterator<Item = &'a mpsc::UnboundedSender<Step>>,
    steps: Vec<Step>,
    limit: Duration,
) {
    let (copies, timeout_ms) = (outboxes.len() / steps.len(), limit.as_millis() as u64);
    let steps = steps.into_iter().flat_map(|mut step| {
        // Only the first of the ranks that share a step follows grammars.
        let vocabulary = std::mem::take(&mut step.vocabulary);
        let mut copies = vec![Step { timeout_ms, ..step }; copies];
        copies[0].vocabulary = vocabulary;
        copies
    });
    outboxes.zip(steps).for_each(|(outbox, step)| _ = outbox.send(step));
}

fn check(
    member: usize,
    answer: Option<Result<StepResult, Status>>,
    hung: impl Fn() -> anyhow::Error,
) -> Result<StepResult, Fault> {
    match answer {
        Some(Ok(result)) => Ok(result),
        Some(Err(status)) if status.code() == Code::DeadlineExceeded => {
            let absent = status.metadata().get(ABSENT_RANK).and_then(|rank| rank.to_str().ok()?.parse().ok());
            Err(Fault { member: absent.unwrap_or(member), cause: hung() })
        }
        Some(Err(status)) => Err(Fault { member, cause: from_status(status) }),
        None => Err(Fault { member, cause: anyhow!("its step stream ended") }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault_from_rank_1(status: Status) -> (usize, String) {
        let fault = check(1, Some(Err(status)), || anyhow!("hung")).unwrap_err();
        (fault.member, fault.cause.to_string())
    }

    #[test]
    fn an_error_blames_its_sender_and_a_missed_collective_the_absent_rank() {
        assert_eq!(fault_from_rank_1(Status::internal("panic: page 7")), (1, "panic: page 7".into()));
        let mut missed = Status::deadline_exceeded("");
        missed.metadata_mut().insert(ABSENT_RANK, 3.into());
        assert_eq!(fault_from_rank_1(missed), (3, "hung".into()));
    }
}
