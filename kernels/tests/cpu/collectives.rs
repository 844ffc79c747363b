use std::time::Duration;

use pypto_kernels::cpu::{Cpu, Isa, Peers, SharedMemory};
use pypto_kernels::ops::Device;
use pypto_kernels::ops::device::Want;
use pypto_kernels::{Error, Shard};

use crate::{bits, contents, noise, on_ranks, open_rank, rows_of};

/// Runs `work` as each rank of tensor-parallel groups of several sizes.
fn in_groups(work: impl Fn(&mut Cpu, Shard) + Sync) {
    for ranks in [2, 3, 8] {
        on_ranks(Isa::best(), ranks, false, &work);
    }
}

#[test]
fn all_reduce_sums_in_rank_order() {
    in_groups(|cpu, shard| {
        for (len, width) in [(1, 5), (0, 9), (140, 1000), (3, 17)] {
            let terms =
                |rank: usize| noise(rank, len * width).iter().map(|value| value * 1.37).collect::<Vec<_>>();
            let add = |sums: Vec<f32>, terms: Vec<f32>| {
                sums.iter().zip(terms).map(|(sum, term)| sum + term).collect()
            };
            let mut rows = rows_of(cpu, &terms(shard.rank), width);
            cpu.all_reduce(&mut rows).unwrap();
            assert!(bits(&contents(&rows, len)) == bits(&(0..shard.ranks).map(terms).reduce(add).unwrap()));
        }
    });
}

#[test]
fn logits_join_uneven_parts_on_the_first_rank() {
    in_groups(|cpu, shard| {
        for (len, width) in [(1, 8), (Cpu::LOGIT_ROWS, 10_019), (2, 262_147)] {
            let expected = noise(width, len * width);
            let columns = shard.of(width);
            let part: Vec<_> =
                expected.chunks(width).flat_map(|row| &row[columns.clone()]).copied().collect();
            let part = rows_of(cpu, &part, columns.len());
            let mut whole = Vec::<f32>::new();
            cpu.read_logits(&part, width, &vec![Want::All; len], |_, row| whole.extend(row.all.unwrap()))
                .unwrap();
            assert!(whole == if shard.is_first() { expected } else { Vec::new() });
        }
    });
}

#[test]
fn broadcasts_in_quick_succession_do_not_mix() {
    in_groups(|cpu, shard| {
        for round in 0..2000 {
            let mut values = [round + shard.rank as u32, u32::MAX];
            cpu.broadcast(&mut values).unwrap();
            assert_eq!(values, [round, u32::MAX]);
        }
    });
}

#[test]
fn a_rank_that_never_comes_is_named_at_the_deadline() {
    let memory = SharedMemory::for_ranks(3).unwrap();
    for (rank, absent) in [(0, 1), (1, 2)] {
        let peers = Peers { memory: memory.clone(), shard: Shard { rank, ranks: 3 }, dp_attention: false };
        let outcome = open_rank(Isa::best(), peers, Duration::from_millis(5)).broadcast(&mut [0]);
        assert!(matches!(outcome, Err(Error::Absent { rank }) if rank == Some(absent)));
    }
}
