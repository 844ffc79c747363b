//! `grpc.health.v1` with reflection, and a client for it. Service `""` is the server, `rank-N` one rank.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use pypto_common::OrRefuse;
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{self, HealthServer};
use tonic_health::pb::{FILE_DESCRIPTOR_SET, HealthCheckRequest, HealthCheckResponse};

use crate::health::{Board, Health, RankState};
use crate::launch::block_on;

pub async fn serve(listener: TcpListener, board: Board) -> Result<()> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(FILE_DESCRIPTOR_SET)
    };
    // Without descriptors, accepting fails at once and for as long as it is tried.
    let incoming = TcpListenerStream::new(listener).then(async |accepted| {
        if accepted.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        accepted
    });
    Server::builder()
        .add_service(HealthServer::new(Probes { board }))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming(incoming)
        .await?;
    Ok(())
}

/// Prints the status of `service`, and fails unless it is serving.
pub fn probe(host: &str, port: u16, service: String, timeout: Duration) -> Result<()> {
    let address = if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}")).context("--host").or_refuse()?;
    let check = async {
        let reply = HealthClient::new(endpoint.connect().await?).check(HealthCheckRequest { service }).await;
        anyhow::Ok(
            reply
                .map_err(|status| anyhow!("{:?}: {}", status.code(), status.message()))?
                .into_inner()
                .status(),
        )
    };
    block_on(async {
        let answer =
            tokio::time::timeout(timeout, check).await.map_err(|_| anyhow!("no answer in {timeout:?}"));
        let status = answer.flatten().with_context(|| format!("cannot probe {address}"))?;
        println!("{}", status.as_str_name());
        ensure!(status == ServingStatus::Serving, "{address} is not serving");
        Ok(())
    })
}

struct Probes {
    board: Board,
}

fn status(health: &Health, service: &str) -> ServingStatus {
    let serving = match health.ranks.iter().find(|rank| service == format!("rank-{}", rank.rank)) {
        Some(rank) => rank.state == RankState::Serving,
        None if service.is_empty() => health.ready().is_ok(),
        None => return ServingStatus::ServiceUnknown,
    };
    if serving { ServingStatus::Serving } else { ServingStatus::NotServing }
}

#[tonic::async_trait]
impl health_server::Health for Probes {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match status(&self.board.borrow(), &request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("the services are \"\" and rank-N")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    /// The status now, and then each change of it.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let start = (self.board.subscribe(), request.into_inner().service, None);
        let changes = futures_util::stream::unfold(start, async |(mut board, service, last)| {
            let now = status(
                &*board.wait_for(|health| Some(status(health, &service)) != last).await.ok()?,
                &service,
            );
            Some((Ok(HealthCheckResponse { status: now.into() }), (board, service, Some(now))))
        });
        Ok(Response::new(changes.boxed()))
    }
}
