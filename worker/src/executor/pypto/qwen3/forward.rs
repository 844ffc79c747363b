//! A pass as one run of the prefill or decode program, which gives logits only for each sequence's last token.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use pypto_kernels::cpu::Isa;
use pypto_kernels::ops::device::{Logits, Want};
use pypto_proto::Work;

use super::batch::windows;
use super::programs::Programs;
use crate::executor::forward::{Forward, ForwardBatch, Stage};

/// The top-k program pads its candidates with nearly the least `f32`, and may return that for a row of NaNs.
const PADDING: f32 = -1e38;

pub struct ProgramForward {
    programs: Programs,
    isa: Isa,
    /// The number of spans in the last pass.
    spans: usize,
    /// The spans of the last pass whose logits are wanted.
    wanted: Vec<usize>,
    /// The best token of each span, if the last pass was a decode.
    greedy: Option<Vec<u32>>,
    /// One row of logits, on the host.
    row: Vec<f32>,
}

/// Where a row's next token is found, from the cheapest place on.
#[derive(Clone, Copy)]
enum Source {
    /// The decode program has chosen the token already.
    Greedy(u32),
    /// The token is among this many from the top-k program.
    Best(usize),
    WholeRow,
}

impl ProgramForward {
    pub(super) fn new(programs: Programs, isa: Isa) -> Self {
        let row = vec![0.0; programs.dimensions.vocab];
        Self { programs, isa, spans: 0, wanted: Vec::new(), greedy: None, row }
    }

    /// Returns the most candidates that the top-k program gives for a row.
    pub fn max_candidates(&self) -> usize {
        self.programs.dimensions.top_k.min(self.row.len())
    }

    fn source(&self, span: usize, want: Want) -> Source {
        match (want, &self.greedy) {
            (Want::Best(1), Some(tokens)) => Source::Greedy(tokens[span]),
            (Want::Best(count), _) if count <= self.max_candidates() => Source::Best(count),
            _ => Source::WholeRow,
        }
    }

    fn read_logit(&self, span: usize, token: u32) -> Result<f32> {
        let mut logit = [0.0];
        self.programs.read_logits(span, token, &mut logit)?;
        Ok(logit[0])
    }
}

impl Forward for ProgramForward {
    /// Prefill computes as many windows for every row as the longest has, so only equals run together.
    fn micro_batches(&self, work: &[Work]) -> Vec<Vec<usize>> {
        let mut batches = BTreeMap::<usize, Vec<usize>>::new();
        for (index, work) in work.iter().enumerate() {
            batches.entry(windows(work.tokens as usize)).or_default().push(index);
        }
        batches.into_values().collect()
    }

    fn forward(&mut self, stage: Stage, batch: &ForwardBatch) -> Result<()> {
        ensure!(stage == Stage::Target, "the programs have no draft layer");
        let mut last_rows = Vec::new();
        let mut rows = 0;
        for span in &batch.spans {
            rows += span.tokens.len();
            last_rows.push(rows - 1);
        }
        let wanted = batch.wanted.iter().map(|row| last_rows.binary_search(row).ok());
        self.wanted = wanted.collect::<Option<_>>().context("the programs cannot score a prompt")?;
        self.spans = batch.spans.len();
        self.greedy = self.programs.forward(&batch.spans)?;
        for span in (0..self.spans).filter(|span| !self.wanted.contains(span)) {
            check_sound(self.read_logit(span, 0)?)?;
        }
        Ok(())
    }

    fn read_logits(&mut self, wants: &[Want], read: &mut dyn FnMut(usize, Logits)) -> Result<()> {
        let sources: Vec<_> =
            self.wanted.iter().zip(wants).map(|(&span, &want)| self.source(span, want)).collect();
        let counts = sources.iter().filter_map(|source| match source {
            Source::Best(count) => Some(*count),
            _ => None,
        });
        let candidates = match counts.max() {
            Some(count) => self.programs.best(self.spans, count)?,
            None => Vec::new(),
        };
        for (index, source) in sources.into_iter().enumerate() {
            let span = self.wanted[index];
            let logits = match source {
                Source::Best(count) => Logits { best: &candidates[span][..count], all: None },
                Source::Greedy(token) => {
                    Logits { best: &[(token, self.read_logit(span, token)?)], all: None }
                }
                Source::WholeRow => {
                    self.programs.read_logits(span, 0, &mut self.row)?;
                    let (token, peak) = self.isa.argmax(&self.row);
                    Logits { best: &[(token as u32, peak)], all: Some(&self.row) }
                }
            };
            check_sound(logits.best[0].1)?;
            read(index, logits);
        }
        Ok(())
    }
}

/// Attention reads whole pages, so a NaN would spread to whoever gets the sequence's pages next.
fn check_sound(logit: f32) -> Result<()> {
    let is_sound = logit.is_finite() && logit > PADDING;
    ensure!(is_sound, "the programs computed NaN or infinity; the weights may be damaged");
    Ok(())
}
