use std::fs::File;
use std::time::{Duration, Instant};

use pypto_kernels::cpu::{Cpu, Isa, Peers, Setup};
use pypto_kernels::{Device, Error, Share, Want};

use crate::{bits, contents, noise, rows_of};

fn member(memory: &File, share: Share, patience: Duration) -> Cpu {
    let group = Some(Peers { memory: memory.try_clone().unwrap(), share, lanes: false });
    let mut cpu =
        Cpu::open(Setup { isa: Isa::best(), threads: 2, crowded: share.ranks > 2, memory_bytes: 0, group })
            .unwrap();
    cpu.set_deadline(Instant::now() + patience);
    cpu
}

/// Runs `work` as each rank of groups of several sizes.
fn in_groups(work: impl Fn(&mut Cpu, Share) + Sync) {
    for ranks in [2, 3, 8] {
        let (memory, work) = (&tempfile::tempfile().unwrap(), &work);
        std::thread::scope(|scope| {
            for share in (0..ranks).map(|rank| Share { rank, ranks }) {
                scope.spawn(move || work(&mut member(memory, share, Duration::from_secs(120)), share));
            }
        });
    }
}

#[test]
fn all_reduce_sums_in_rank_order() {
    in_groups(|cpu, share| {
        for (len, width) in [(1, 5), (0, 9), (140, 1000), (3, 17)] {
            let terms =
                |rank: usize| noise(rank, len * width).iter().map(|value| value * 1.37).collect::<Vec<_>>();
            let add = |sums: Vec<f32>, terms: Vec<f32>| {
                sums.iter().zip(terms).map(|(sum, term)| sum + term).collect()
            };
            let mut rows = rows_of(cpu, &terms(share.rank), width);
            cpu.all_reduce(&mut rows).unwrap();
            assert!(bits(&contents(&rows, len)) == bits(&(0..share.ranks).map(terms).reduce(add).unwrap()));
        }
    });
}

#[test]
fn logits_join_uneven_parts_on_the_first_rank() {
    in_groups(|cpu, share| {
        for (len, width) in [(1, 8), (Cpu::LOGIT_ROWS, 10_019), (2, 262_147)] {
            let (expected, columns) = (noise(width, len * width), share.of(width));
            let part: Vec<_> =
                expected.chunks(width).flat_map(|row| &row[columns.clone()]).copied().collect();
            let (part, mut whole) = (rows_of(cpu, &part, columns.len()), Vec::<f32>::new());
            cpu.read_logits(&part, width, &vec![Want::All; len], |_, row| whole.extend(row.all.unwrap()))
                .unwrap();
            assert!(whole == if share.leads() { expected } else { Vec::new() });
        }
    });
}

#[test]
fn broadcasts_in_quick_succession_do_not_mix() {
    in_groups(|cpu, share| {
        for round in 0..2000 {
            let mut values = [round + share.rank as u32, u32::MAX];
            cpu.broadcast(&mut values).unwrap();
            assert_eq!(values, [round, u32::MAX]);
        }
    });
}

#[test]
fn a_rank_that_never_comes_is_named_at_the_deadline() {
    let memory = tempfile::tempfile().unwrap();
    for (rank, absent) in [(0, 1), (1, 2)] {
        let outcome = member(&memory, Share { rank, ranks: 3 }, Duration::from_millis(5)).broadcast(&mut [0]);
        assert!(matches!(outcome, Err(Error::Absent { rank }) if rank == Some(absent)));
    }
}
