//! A step's inputs. All are lists of `i32`, packed into one pinned buffer and sent in one copy. Where
//! each lands depends only on the lengths of the lists, so steps of one shape can share a graph.

use std::ops::Range;
use std::rc::Rc;

use super::Ascend;
use super::cann::{Card, Dtype, Pinned, Tensor, padded};
use super::graphs::{BUCKET_STEP, Bucket, PADDING_TOKENS};
use crate::{Result, Span};

/// What an input is made from.
pub struct StepShape<'a> {
    /// With the padding of a captured step.
    pub spans: &'a [Span<'a>],
    /// No span goes past this position. Steps that share a graph have the same reach.
    pub reach: usize,
    /// The most rows that any lane has.
    pub lane_rows: usize,
}

impl StepShape<'_> {
    /// Each row's span and position.
    pub fn rows(&self) -> impl Iterator<Item = (&Span<'_>, usize)> {
        self.spans
            .iter()
            .flat_map(|span| (span.position..).take(span.tokens.len()).map(move |position| (span, position)))
    }
}

/// One of the lists that every step carries.
#[derive(Clone, Copy)]
pub struct Input(usize);

type Fill = Box<dyn Fn(&StepShape, &mut Vec<i32>)>;

#[derive(Default)]
struct Group {
    page_tokens: usize,
    /// Pages past the pool's own, where padding rows write.
    spare: Vec<u32>,
}

pub struct Inputs {
    groups: Vec<Group>,
    extras: Vec<Fill>,
    words: Vec<i32>,
    pinned: Pinned,
    /// For eager steps, and for padded ones. Graphs are lost when theirs grows, which must happen in all lanes alike.
    uploaded: [Tensor; 2],
}

impl Inputs {
    pub fn new(card: &Rc<Card>) -> Result<Self> {
        let (groups, extras, words) = Default::default();
        Ok(Self {
            groups,
            extras,
            words,
            pinned: Pinned::new(card, 0)?,
            uploaded: [Tensor::new(card, Dtype::I32, &[0])?, Tensor::new(card, Dtype::I32, &[0])?],
        })
    }

    /// Writes every list into `words`, in the order that [`Batch`] reads them. Returns where each is.
    fn pack(&mut self, step: &StepShape, wanted: &[usize]) -> Vec<Range<usize>> {
        self.words.clear();
        let mut lists = Vec::new();
        let mut list = |fill: &dyn Fn(&mut Vec<i32>)| {
            let start = self.words.len();
            fill(&mut self.words);
            lists.push(start..self.words.len());
            self.words.resize(start + padded(4 * (self.words.len() - start)) / 4, 0);
        };
        list(&|words| words.extend(step.rows().map(|(_, position)| position as i32)));
        list(&|words| words.extend(wanted.iter().map(|&row| row as i32)));
        for (index, &Group { page_tokens, .. }) in self.groups.iter().enumerate() {
            list(&|words| {
                for span in step.spans {
                    // Operators do not check page ids, so the filler is a real one.
                    let pages = span.pages[index].iter().map(|&page| page as i32).chain(std::iter::repeat(0));
                    words.extend(pages.take(step.reach.div_ceil(page_tokens)));
                }
            });
            list(&|words| {
                words.extend(step.rows().map(|(span, position)| {
                    (span.pages[index][position / page_tokens] as usize * page_tokens
                        + position % page_tokens) as i32
                }));
            });
        }
        self.extras.iter().for_each(|fill| list(&|words| fill(step, words)));
        lists
    }
}

#[derive(Default)]
pub struct Batch {
    /// Positions, wanted rows, each group's page table and slots, then the inputs that were added.
    lists: Vec<Tensor>,
    groups: usize,
    /// For each span: the row after its last, and the position after its last.
    pub(super) row_ends: Vec<i64>,
    pub(super) contexts: Vec<i64>,
    pub(super) reach: usize,
    pub(super) lane_rows: usize,
    /// Set if the step has been padded to a shape that graphs have. Operators may then take only that
    /// shape from the host, and nothing else that changes from step to step.
    pub(super) bucket: Option<Bucket>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.lists[0].elements()
    }

    /// `[rows]`.
    pub fn positions(&self) -> Tensor {
        self.lists[0].clone()
    }

    /// The rows whose logits are wanted.
    pub fn wanted(&self) -> Tensor {
        self.lists[1].clone()
    }

    /// `[spans, pages up to the reach]`.
    pub fn page_table(&self, group: usize) -> Tensor {
        let (table, spans) = (&self.lists[2 + 2 * group], self.row_ends.len());
        table.reshape(&[spans, table.elements() / spans])
    }

    /// `[rows]`: `page * page_tokens + offset` for each row's position.
    pub fn slots(&self, group: usize) -> Tensor {
        self.lists[3 + 2 * group].clone()
    }

    pub fn input(&self, Input(index): Input) -> Tensor {
        self.lists[2 + 2 * self.groups + index].clone()
    }
}

impl Ascend {
    /// Has every step carry one more list. `fill` appends it, with a length that depends only on the
    /// number and lengths of the spans and on the reach.
    pub fn add_input(&mut self, fill: impl Fn(&StepShape, &mut Vec<i32>) + 'static) -> Input {
        self.inputs.extras.push(Box::new(fill));
        Input(self.inputs.extras.len() - 1)
    }

    /// Has every step carry a cache group's page table and slots. Returns how many pages its cache must
    /// have: those of the pool, and spare ones for padding.
    pub fn declare_group(&mut self, group: usize, page_tokens: usize, pages: usize) -> usize {
        let all = pages + if self.options.graphs { PADDING_TOKENS.div_ceil(page_tokens) } else { 0 };
        let groups = &mut self.inputs.groups;
        groups.resize_with(groups.len().max(group + 1), Group::default);
        groups[group] = Group { page_tokens, spare: (pages as u32..all as u32).collect() };
        all
    }

    pub(super) fn upload_step(&mut self, spans: &[Span], wanted: &[usize], batch: &mut Batch) -> Result<()> {
        let reach = spans.iter().map(|span| span.position + span.tokens.len()).max().unwrap_or(0);
        batch.bucket =
            self.agree_on_bucket(self.graphs.bucket(spans, wanted.len(), reach), spans.is_empty())?;

        let (spare, padded_wanted): (Vec<_>, Vec<_>);
        let (mut spans, mut wanted) = (spans.to_vec(), wanted);
        if let Some(Bucket { spans: count, span_tokens, span_wanted, .. }) = batch.bucket {
            spare = self.inputs.groups.iter().map(|group| group.spare.clone()).collect();
            let tokens = &[0; PADDING_TOKENS][..span_tokens];
            let padding = (0..count - spans.len()).map(|index| Span {
                tokens,
                position: index % BUCKET_STEP * span_tokens,
                pages: &spare,
            });
            let padding_wanted =
                (spans.len()..count).flat_map(|span| (span * span_tokens..).take(span_wanted));
            padded_wanted = wanted.iter().copied().chain(padding_wanted).collect();
            spans.extend(padding);
            wanted = &padded_wanted;
        }
        batch.reach = batch.bucket.map_or(reach, |bucket| bucket.reach);
        batch.contexts = spans.iter().map(|span| (span.position + span.tokens.len()) as i64).collect();
        let row_ends = spans.iter().scan(0, |rows, span| {
            *rows += span.tokens.len() as i64;
            Some(*rows)
        });
        batch.row_ends = row_ends.collect();

        let rows = batch.row_ends.last().map_or(0, |&rows| rows as usize);
        batch.lane_rows = if batch.bucket.is_some() { rows } else { rows.max(self.lane_rows) };

        let step = StepShape { spans: &spans, reach: batch.reach, lane_rows: batch.lane_rows };
        let lists = self.inputs.pack(&step, wanted);
        let Inputs { groups, words, pinned, uploaded, .. } = &mut self.inputs;
        let uploaded = &mut uploaded[usize::from(batch.bucket.is_some())];
        if uploaded.elements() < words.len() {
            if batch.bucket.is_some() {
                self.graphs.forget();
            }
            *uploaded = Tensor::new(&self.card, Dtype::I32, &[2 * words.len()])?;
            pinned.grow(uploaded.bytes())?;
        }
        batch.groups = groups.len();
        batch.lists =
            lists.into_iter().map(|list| uploaded.piece(4 * list.start, Dtype::I32, &[list.len()])).collect();
        self.stream.send(words, pinned, &uploaded.front(&[words.len()]))
    }
}
