//go:build linux

// Rank is a rank of bench/pauses whose state is all on every rank.
package main

import "github.com/rankmesh/rankmesh/bench/pauses/internal/trainer"

func main() { trainer.Run(trainer.NewBytes(trainer.Size()), trainer.Size) }
