package elastic

import (
	"context"
	"os"
	"syscall"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/settings"
)

// An Option changes how [New] sets up a group.
type Option struct{ apply func(*options) }

type options struct {
	onReform []func(context.Context, *client.Comm) error
	signals  []os.Signal
	dir      string
	every    int64
	interval time.Duration
}

// OnReform calls f on every rank of each epoch, the first included, once all
// hold the state and before the epoch's first step. It may run collectives,
// for instance to derive communicators, but must not change the State. Its
// errors count as those of a step.
func OnReform(f func(ctx context.Context, world *client.Comm) error) Option {
	return Option{func(o *options) {
		if f != nil {
			o.onReform = append(o.onReform, f)
		}
	}}
}

// CheckpointDir sets where checkpoints are kept. The default, also for "", is
// RANKMESH_CHECKPOINT_DIR, and without that there are none. Ranks may share a
// directory or have one each, but no two jobs may share one.
func CheckpointDir(dir string) Option { return Option{func(o *options) { o.dir = dir }} }

// CheckpointEvery writes a checkpoint at each multiple of a number of steps.
func CheckpointEvery(steps int64) Option { return Option{func(o *options) { o.every = steps }} }

// CheckpointInterval writes a checkpoint whenever d has passed since the last.
// The default is RANKMESH_CHECKPOINT_INTERVAL, or else one minute unless
// [CheckpointEvery] is given.
func CheckpointInterval(d time.Duration) Option { return Option{func(o *options) { o.interval = d }} }

// LeaveOn sets the signals that make the rank leave, in place of SIGTERM.
// With none, the group handles no signal.
func LeaveOn(signals ...os.Signal) Option { return Option{func(o *options) { o.signals = signals }} }

func resolve(opts []Option) (options, error) {
	o := options{signals: []os.Signal{syscall.SIGTERM}}
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&o)
		}
	}
	if o.every < 0 || o.interval < 0 {
		return o, fault.Invalid("checkpoints are set to every %d steps and every %v: neither can be negative", o.every, o.interval)
	}
	var env settings.Reader
	if o.dir == "" {
		o.dir = env.Get("CHECKPOINT_DIR")
	}
	settings.Fill(&env, &o.interval, "CHECKPOINT_INTERVAL", settings.Duration)
	if o.every == 0 && o.interval == 0 {
		o.interval = time.Minute
	}
	return o, env.Err()
}
