//! Generates the gRPC code with `protox`, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=worker.proto");
    println!("cargo::rerun-if-changed=host.proto");
    let descriptors = protox::compile(["worker.proto", "host.proto"], ["."])?;
    // An adapter's weights go to every rank, without a copy for each.
    tonic_prost_build::configure().bytes(".pypto.worker.ModuleUpdate").compile_fds(descriptors)?;
    Ok(())
}
