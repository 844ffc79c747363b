//! The step streams of one replica's loaded ranks. Every rank gets every step, and the first one answers.
//! Lanes each get their own step, and all answer.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::future::select_all;
use futures_util::{StreamExt, stream};
use pypto_proto::{
    ABSENT_RANK, Admission, Description, NewPages, Residence, Sampling, Step, StepResult, Work, Workload,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tonic::{Code, Status};

use super::link::{Link, advancing, from_status, silence};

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

    /// Runs one token through everything that a request will use, collectives included.
    pub async fn warm_up(&mut self, limit: Duration) -> Result<(), Fault> {
        let sampling = Some(Sampling::greedy());
        let pages = (0..self.description.cache_groups.len() as u32).map(|group| NewPages {
            group,
            first_index: 0,
            pages: vec![0],
        });
        let admit = Step {
            admitted: vec![Admission { tokens: vec![0], prompt_tokens: 1, sampling, ..Admission::default() }],
            work: vec![Work { tokens: 1, pages: pages.collect(), ..Work::default() }],
            busiest: (self.description.lanes > 0).then_some(Workload { tokens: 1, sequences: 1 }),
            ..Step::default()
        };
        for step in [admit, Step { released: vec![0], ..Step::default() }] {
            send(self.links.iter().map(|link| &link.steps), vec![step], limit);
            let answers = self.links.iter_mut().enumerate().map(async |(member, link)| {
                let answer =
                    advancing(limit + REPORT_GRACE, link.results.next()).await.map_err(Fault::of(member))?;
                check(member, answer, || {
                    anyhow!("its warm-up took over {limit:?}; --init-timeout raises the limit")
                })
            });
            futures_util::future::try_join_all(answers).await?;
        }
        Ok(())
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
                moved = moved => moved,
                () = silence(channel.clone(), silent) => Err(Fault { member, cause: hang(silent) }),
                () = tokio::time::sleep(limit + REPORT_GRACE) => Err(Fault { member, cause: slow() }),
            }
        });
        futures_util::future::try_join_all(moves).await.map(drop)
    }

    /// Passes on steps and results until something goes wrong.
    pub async fn run(
        &mut self,
        mut steps: mpsc::UnboundedReceiver<Vec<Step>>,
        limit: Duration,
        mut settled: impl FnMut(Vec<StepResult>),
    ) -> Fault {
        let hung = || hang(limit);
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
            silences.push(Box::pin(silence(link.channel.clone(), limit)));
        }
        let mut silences = select_all(silences);
        let (mut in_flight, mut step_began) = (0_usize, Instant::now());
        let mut answers = vec![VecDeque::new(); self.description.lanes.max(1) as usize];
        loop {
            tokio::select! {
                Some(step) = steps.recv() => {
                    send(outboxes.iter(), step, limit);
                    if in_flight == 0 {
                        step_began = Instant::now();
                    }
                    in_flight += 1;
                }
                Some((member, answer)) = results.next() => match check(member, answer, hung) {
                    Ok(result) if member < answers.len() => {
                        answers[member].push_back(result);
                        if answers.iter().all(|lane| !lane.is_empty()) {
                            (in_flight, step_began) = (in_flight - 1, Instant::now());
                            settled(answers.iter_mut().filter_map(VecDeque::pop_front).collect());
                        }
                    }
                    Ok(_) => {}
                    Err(fault) => return fault,
                },
                ((), member, _) = &mut silences => return Fault { member, cause: hung() },
                () = sleep_until(step_began + limit + REPORT_GRACE), if in_flight > 0 => {
                    let member = answers.iter().position(VecDeque::is_empty).unwrap_or(0);
                    return Fault { member, cause: hung() };
                }
            }
        }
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
    let steps = steps.into_iter().flat_map(|step| std::iter::repeat_n(Step { timeout_ms, ..step }, copies));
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
