//! The two all-to-alls of an MoE layer between DP ranks. *Dispatch* sends a row once to each rank that holds any of
//! its experts, and *combine* brings back the sum of that rank's experts.

use super::routing::Route;
use crate::cpu::isa::math::add;
use crate::cpu::isa::tile::{LANES, Lanes};
use crate::cpu::{Cpu, Rows};
use crate::ops::moe::MoeSpec;
use crate::{Result, Shard};

pub struct Dispatcher {
    /// The number of values in a row, which travels with its padding.
    row_values: usize,
    top_k: usize,
    /// The rank that holds each expert.
    owners: Vec<usize>,
    /// The rows of this rank that went to each rank.
    sent: Vec<Vec<usize>>,
    /// The message to each rank.
    outgoing: Vec<Vec<f32>>,
    /// The message from each rank. After a dispatch it is a list of records, each a row and then its routes.
    incoming: Vec<Vec<f32>>,
    /// The sender of each received row, and where the row's record starts in that rank's message.
    received: Vec<(usize, usize)>,
    /// The routes of the received rows.
    routes: Vec<Route>,
}

impl Dispatcher {
    pub fn new(spec: &MoeSpec) -> Self {
        let ranks = spec.ep_shard.ranks;
        let mut owners = vec![0; spec.experts];
        for rank in 0..ranks {
            owners[Shard { rank, ranks }.of(spec.experts)].fill(rank);
        }
        Self {
            row_values: spec.hidden.next_multiple_of(LANES),
            top_k: spec.top_k,
            owners,
            sent: vec![Vec::new(); ranks],
            outgoing: vec![Vec::new(); ranks],
            incoming: vec![Vec::new(); ranks],
            received: Vec::new(),
            routes: Vec::new(),
        }
    }

    pub fn dispatch(&mut self, cpu: &mut Cpu, routes: &[Route], input: &Rows) -> Result<()> {
        for (rank, (message, sent)) in self.outgoing.iter_mut().zip(&mut self.sent).enumerate() {
            message.clear();
            sent.clear();
            for (row, routes) in routes.chunks_exact(self.top_k).enumerate() {
                if routes.iter().any(|route| self.owners[route.expert as usize] == rank) {
                    sent.push(row);
                    message.extend(input.row(row).as_flattened());
                    message.extend(routes.iter().flat_map(|route| [route.expert as f32, route.weight]));
                }
            }
        }
        self.all_to_all(cpu)?;

        let record_values = self.row_values + 2 * self.top_k;
        self.received.clear();
        self.routes.clear();
        for (rank, message) in self.incoming.iter().enumerate() {
            for start in (0..message.len()).step_by(record_values) {
                self.received.push((rank, start));
                for &[expert, weight] in message[start + self.row_values..start + record_values].as_chunks().0
                {
                    self.routes.push(Route { expert: expert as u32, weight });
                }
            }
        }
        Ok(())
    }

    /// Returns the routes of the rows that the last dispatch received.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Returns one of the rows that the last dispatch received.
    pub fn row(&self, row: usize) -> &[Lanes] {
        let (rank, start) = self.received[row];
        self.incoming[rank][start..][..self.row_values].as_chunks().0
    }

    /// Sends back `sums`, which has a row for each received row, and adds up what comes back for this rank's `rows`.
    pub fn combine(&mut self, cpu: &mut Cpu, sums: &Rows, rows: usize, out: &mut Rows) -> Result<()> {
        for message in &mut self.outgoing {
            message.clear();
        }
        for (row, &(rank, _)) in self.received.iter().enumerate() {
            self.outgoing[rank].extend(sums.row(row).as_flattened());
        }
        self.all_to_all(cpu)?;

        let blocks = out.blocks();
        let out = out.resize(rows);
        out.fill([0.0; LANES]);
        for (message, sent) in self.incoming.iter().zip(&self.sent) {
            for (terms, row) in message.as_chunks().0.chunks_exact(blocks).zip(sent) {
                add(&mut out[row * blocks..][..blocks], terms);
            }
        }
        Ok(())
    }

    fn all_to_all(&mut self, cpu: &mut Cpu) -> Result<()> {
        let group = cpu.dp_group.as_mut().expect("only a DP rank has a dispatcher");
        group.all_to_all(&self.outgoing, &mut self.incoming)
    }
}
