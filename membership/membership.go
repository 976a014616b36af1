// Package membership tells which processes form a job. Programs join one
// through package client.
package membership

import (
	"context"

	"github.com/rankmesh/rankmesh/internal/membership"
)

// Config says where a job's keys are, for [Describe].
type Config = membership.Config

// A Member is one process of a job.
type Member = membership.Member

// A Snapshot is what etcd knows of a job.
type Snapshot = membership.Snapshot

// Describe reads a job's keys.
func Describe(ctx context.Context, cfg Config) (*Snapshot, error) {
	return membership.Describe(ctx, cfg)
}

// Memory stands in for etcd among the ranks in one process.
type Memory = membership.Memory

// NewMemory returns an empty Memory.
func NewMemory() *Memory { return membership.NewMemory() }
