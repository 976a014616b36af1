package membership

import (
	"context"

	"github.com/rankmesh/rankmesh/internal/membership"
)

// Epoch is one fixed set of members.
//
// Deprecated: client.Join and package elastic do this for every rank.
type Epoch = membership.Epoch

// Presence is the outcome of asking a member's address who is there.
//
// Deprecated: client.Join and package elastic do this for every rank.
type Presence = membership.Presence

// Progress is how far a rank has come under package elastic.
//
// Deprecated: client.Join and package elastic do this for every rank.
type Progress = membership.Progress

// Report is what a member says about the epoch that it gives up.
//
// Deprecated: client.Join and package elastic do this for every rank.
type Report = membership.Report

// Session is one process's registration in a job.
//
// Deprecated: client.Join and package elastic do this for every rank.
type Session = membership.Session

// Verdict is the outcome of the Progress that members reported.
//
// Deprecated: client.Join and package elastic do this for every rank.
type Verdict = membership.Verdict

// The outcomes of a probe.
//
// Deprecated: client.Join and package elastic do this for every rank.
const (
	Unknown = membership.Unknown
	Present = membership.Present
	Gone    = membership.Gone
)

// Errors for errors.Is.
//
// Deprecated: use client.ErrFinished and client.ErrWiped, which are the same values.
var (
	ErrFinished = membership.ErrFinished
	ErrWiped    = membership.ErrWiped
)

// Open registers the process.
//
// Deprecated: client.Join and package elastic do this for every rank.
func Open(ctx context.Context, cfg Config) (*Session, error) { return membership.Open(ctx, cfg) }
