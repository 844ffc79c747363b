//! The two all-to-alls of an expert layer between lanes. A row goes once to each rank that holds any of
//! its experts, and their sum comes back.

use super::routing::Route;
use crate::cpu::tile::{LANES, Lanes};
use crate::cpu::{Cpu, Rows};
use crate::deepseek::Shape;
use crate::{Result, Share};

pub struct Exchange {
    hidden: usize,
    routes_per_row: usize,
    /// The rank that holds each expert.
    owners: Vec<usize>,
    /// For each rank, our rows that went there.
    sent: Vec<Vec<usize>>,
    outgoing: Vec<Vec<f32>>,
    /// After a dispatch, records of a row and then its routes.
    incoming: Vec<Vec<f32>>,
    /// For each row that came, its rank and where its record starts.
    received: Vec<(usize, usize)>,
    routes: Vec<Route>,
}

impl Exchange {
    pub fn new(shape: &Shape) -> Self {
        let ranks = shape.expert_share.ranks;
        let owners = (0..ranks).flat_map(|rank| Share { rank, ranks }.of(shape.experts).map(move |_| rank));
        Self {
            hidden: shape.hidden,
            routes_per_row: shape.experts_per_token,
            owners: owners.collect(),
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
            for (row, routes) in routes.chunks_exact(self.routes_per_row).enumerate() {
                if routes.iter().any(|route| self.owners[route.expert as usize] == rank) {
                    sent.push(row);
                    message.extend(input.values(row));
                    message.extend(routes.iter().flat_map(|route| [route.expert as f32, route.weight]));
                }
            }
        }
        self.swap(cpu)?;

        let record = self.hidden + 2 * self.routes_per_row;
        self.received.clear();
        self.routes.clear();
        for (rank, message) in self.incoming.iter().enumerate() {
            for start in (0..message.len()).step_by(record) {
                self.received.push((rank, start));
                let routes = message[start + self.hidden..start + record].as_chunks().0;
                self.routes
                    .extend(routes.iter().map(|&[expert, weight]| Route { expert: expert as u32, weight }));
            }
        }
        Ok(())
    }

    /// Of the rows that came.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    pub fn row(&self, row: usize) -> &[Lanes] {
        let (rank, start) = self.received[row];
        self.incoming[rank][start..][..self.hidden].as_chunks().0
    }

    /// Returns `sums`, a row for each that came, and adds up what comes back for our own `rows`.
    pub fn combine(&mut self, cpu: &mut Cpu, sums: &Rows, rows: usize, out: &mut Rows) -> Result<()> {
        self.outgoing.iter_mut().for_each(Vec::clear);
        for (row, &(rank, _)) in self.received.iter().enumerate() {
            self.outgoing[rank].extend(sums.values(row));
        }
        self.swap(cpu)?;

        let out = out.resize(rows);
        out.fill([0.0; LANES]);
        for (message, sent) in self.incoming.iter().zip(&self.sent) {
            for (terms, row) in message.chunks_exact(self.hidden).zip(sent) {
                let sums = &mut out.as_flattened_mut()[row * self.hidden..];
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
        }
        Ok(())
    }

    fn swap(&mut self, cpu: &mut Cpu) -> Result<()> {
        cpu.lanes.as_mut().expect("lanes form a group").all_to_all(&self.outgoing, &mut self.incoming)
    }
}
