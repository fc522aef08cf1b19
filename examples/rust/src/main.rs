//! forces MODEL.pt2: the energy of four atoms, and the force on each, which is minus its gradient.

mod torchrig;

use std::process::ExitCode;
use torchrig::{Model, Result, Tensor};

fn run() -> Result<()> {
    let path = std::env::args().nth(1).ok_or("Name the model: forces MODEL.pt2")?;
    let model = Model::load(&path)?;
    let mut atoms = [0.0, 0.0, 0.0, 1.1, 0.0, 0.0, 0.2, 0.9, 0.0, 0.4, 0.3, 0.8];
    let positions = Tensor::view(&mut atoms, &[4, 3])?.requires_grad()?;

    let energy = model.call(&[&positions])?;
    println!("energy {:.12}", energy.to_vec()?[0]);
    for slope in energy.gradient(&positions)?.to_vec()?.chunks(3) {
        println!("force {:.12} {:.12} {:.12}", -slope[0], -slope[1], -slope[2]);
    }
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
