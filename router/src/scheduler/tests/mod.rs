//! The scheduler against a checking worker, with a page audit after every event.

mod adapters;
mod behaviours;
mod fairness;
mod host_tier;
mod lanes;
mod properties;
mod recovery;
mod worker;

use std::collections::VecDeque;
use std::sync::Arc;

use pypto_proto::{AdapterLimits, AdapterWeights, CacheGroup, Description, Sampling, Step};

use self::worker::{Worker, next_token};
use super::{Adapter, End, FaultId, Job, Policy, Request, RequestId, Scheduler, plan};

fn request(prompt: impl IntoIterator<Item = u32>, max_tokens: usize) -> Request {
    let prompt = prompt.into_iter().collect();
    Request {
        name: String::new(),
        prompt,
        max_tokens,
        sampling: Sampling::greedy(),
        score_prompt: false,
        cache_salt: None,
        adapter: None,
        priority: 0,
        choice: 0,
        index_in_call: 0,
    }
}

fn adapter(id: u64) -> Arc<Adapter> {
    let weights = AdapterWeights { id, updates: Vec::new() };
    Arc::new(Adapter { name: id.to_string(), digest: [id as u8; 32], weights, pinned: false.into() })
}

fn slots(slots: u32) -> Option<AdapterLimits> {
    Some(AdapterLimits { slots, ..AdapterLimits::default() })
}

fn group(page_tokens: u32, pages: u32, window_tokens: Option<u32>) -> CacheGroup {
    CacheGroup { page_tokens, pages, window_tokens, ..CacheGroup::default() }
}

#[derive(Debug, Default, PartialEq)]
struct Answer {
    scored: Vec<u32>,
    tokens: Vec<u32>,
    end: Option<End>,
}

impl Answer {
    /// What `request` gets with no scheduler in the way.
    fn alone(request: &Request) -> Self {
        let (mut tokens, mut end) = (request.prompt.clone(), End::Length);
        while end == End::Length && tokens.len() < request.prompt.len() + request.max_tokens {
            tokens.push(next_token(request.adapter.as_ref().map(|adapter| adapter.weights.id), &tokens));
            if request.sampling.stop_tokens.contains(&tokens[tokens.len() - 1]) {
                end = End::Stop;
            }
        }
        let scored = if request.score_prompt { request.prompt[1..].to_vec() } else { Vec::new() };
        Self { scored, tokens: tokens.split_off(request.prompt.len()), end: Some(end) }
    }
}

struct Client {
    request: Request,
    answer: Answer,
    cached_tokens: usize,
    aborted: bool,
}

struct Rig {
    scheduler: Scheduler,
    worker: Worker,
    in_flight: VecDeque<Step>,
    clients: Vec<Client>,
}

impl Rig {
    fn new(cache_groups: Vec<CacheGroup>, max_sequences: u32, max_step_tokens: u32, policy: Policy) -> Self {
        Self::of(
            Description { cache_groups, max_sequences, max_step_tokens, ..Description::default() },
            policy,
        )
    }

    fn of(limits: Description, policy: Policy) -> Self {
        let scheduler = Scheduler::new(&limits, policy);
        Self { scheduler, worker: Worker::new(limits), in_flight: VecDeque::new(), clients: Vec::new() }
    }

    fn add(&mut self, request: Request) {
        self.scheduler.enqueue(self.scheduler.job(RequestId(self.clients.len() as u64), request.clone()));
        self.clients.push(Client { request, answer: Answer::default(), cached_tokens: 0, aborted: false });
    }

    /// Adds one call with this many choices.
    fn add_choices(&mut self, request: &Request, choices: u64) {
        (0..choices)
            .for_each(|choice| self.add(Request { choice, index_in_call: choice, ..request.clone() }));
    }

    fn abort(&mut self, client: usize) {
        self.scheduler.abort(RequestId(client as u64));
        self.clients[client].aborted = true;
        self.audit();
    }

    /// Loses the worker and the steps in flight. Returns the clients that are convicted, and so ended.
    fn crash(&mut self, fault: FaultId) -> Vec<usize> {
        self.worker.restart();
        self.in_flight.clear();
        self.scheduler.recover(fault);
        let convicted = self.scheduler.take_accused();
        convicted.iter().map(|job| job.id.0 as usize).inspect(|&client| self.abort(client)).collect()
    }

    /// The token count of each sequence in the new step.
    fn plan(&mut self) -> Option<Vec<u32>> {
        let step = plan(std::slice::from_mut(&mut self.scheduler)).map(|mut steps| steps.remove(0));
        self.audit();
        self.in_flight.extend(step.clone());
        Some(step?.work.iter().map(|work| work.tokens + work.drafts).collect())
    }

    fn settle(&mut self) -> bool {
        let Some(step) = self.in_flight.pop_front() else { return false };
        for update in self.scheduler.settle(self.worker.run(step)) {
            let client = &mut self.clients[update.request.0 as usize];
            assert!(!client.aborted && client.answer.end.is_none(), "an update after the end");
            if let Some(prefill) = update.prefill {
                client.cached_tokens = prefill.cached_tokens;
                client.answer.scored.extend(prefill.scores.iter().map(|token| token.id));
            }
            client.answer.tokens.extend(update.tokens.iter().map(|token| token.id));
            client.answer.end = update.end;
        }
        self.audit();
        true
    }

    /// Runs until nothing is left. Every client must have its own answer, and every page be free.
    fn finish(&mut self) {
        for steps in 0.. {
            assert!(steps < 20_000, "the scheduler is going round in circles");
            while self.in_flight.len() < 2 && self.plan().is_some() {}
            if !self.settle() {
                break;
            }
            // Two results may reach the engine together.
            if steps % 3 == 2 {
                self.settle();
            }
        }
        let describe =
            |job: &Job| (job.id.0, job.order().0, job.len(), job.record.is_suspect(), job.blocked_since);
        let running = self
            .scheduler
            .running
            .iter()
            .map(|(id, sequence)| (id.0, describe(&sequence.job), sequence.planned));
        let stuck = (Vec::from_iter(running), Vec::from_iter(self.scheduler.queued().map(describe)));
        assert!(stuck.0.is_empty() && stuck.1.is_empty(), "these are stuck, running and queued: {stuck:?}");
        for client in &self.clients {
            let alone = Answer::alone(&client.request);
            assert!(
                client.aborted && alone.tokens.starts_with(&client.answer.tokens) || client.answer == alone
            );
        }
        assert_eq!(self.scheduler.cache_usage(), 0.0);
        assert!(self.worker.is_empty());
    }

    fn audit(&self) {
        let live: Vec<_> = self.scheduler.running.values().map(|sequence| &sequence.tables).collect();
        self.scheduler.cache.audit(&live);
        for queue in [&self.scheduler.waiting, &self.scheduler.parked] {
            assert_eq!(queue.workload(), queue.values().map(|job| job.workload(0)).sum::<usize>());
        }
    }
}
