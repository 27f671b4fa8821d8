//! Boots Debian's arm64 kernel in QEMU, with nothing but busybox and the arm64 package.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::archive;
use crate::debian::Apt;
use crate::package::{Arch, Package};
use crate::setup;
use crate::shell::{Run, cached, only_file_in, top};

pub fn try_package() -> Result<()> {
    setup::packages(setup::ARM64_GUEST)?;
    let package = Package { arch: vec![Arch::Arm64], debug: false };
    package.run()?;

    let debian = cached("kernels/arm64/debian", fetch)?;
    let [root, initramfs] = ["root", "initramfs"].map(|name| debian.with_file_name(name));
    let _ = fs::remove_dir_all(&root);
    Command::new("dpkg-deb").arg("--extract").args([&package.deb(Arch::Arm64), &root]).run()?;
    let modules = only_file_in(&debian.join("lib/modules"))
        .context("this needs Debian 12's kernel, so run it on Debian 12")?;
    fs::create_dir(root.join("bin"))?;
    for (from, to) in [
        (debian.join("bin/busybox"), "bin/busybox"),
        (modules.join("kernel/drivers/net/veth.ko"), "veth.ko"),
        (top().join("tests/src/everything.toml"), "policy.toml"),
        (top().join("xtask/src/guest/arm64.sh"), "init"),
    ] {
        fs::copy(&from, root.join(to))
            .with_context(|| format!("cannot copy {}", from.display()))?;
    }
    archive(&root, &initramfs)?;

    let release = modules.file_name().unwrap_or_default().display();
    let console = Command::new("qemu-system-aarch64")
        .args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"])
        .args(["-machine", "virt", "-cpu", "cortex-a72", "-smp", "2", "-m", "1G"])
        .args(["-append", "console=ttyAMA0 loglevel=1 panic=-1", "-kernel"])
        .arg(debian.join(format!("boot/vmlinuz-{release}")))
        .arg("-initrd")
        .arg(initramfs)
        .stdin(Stdio::null())
        .read()?;
    println!("{console}");
    ensure!(console.lines().any(|line| line.trim() == "passed"), "the arm64 package failed");
    Ok(())
}

/// Unpacks the arm64 kernel and busybox.
fn fetch(scratch: &Path) -> Result<PathBuf> {
    let apt = Apt::for_architecture(scratch, "arm64")?;
    let needs = apt.command("apt-cache").args(["depends", "linux-image-arm64"]).read()?;
    let kernel = needs.split_whitespace().skip_while(|&word| word != "Depends:").nth(1);
    apt.unpack(&[kernel.context("apt knows no Linux for arm64")?, "busybox-static"])
}
