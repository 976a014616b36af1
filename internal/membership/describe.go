package membership

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// A Snapshot is what etcd knows about a job at one moment.
type Snapshot struct {
	// Epoch is the latest epoch, or nil. Its Rank is -1 and it has no Secret.
	Epoch *Epoch
	// Finished says that the run is complete.
	Finished bool
	// Size is the number of ranks that a first epoch needs, or 0 if unknown.
	Size int
	// Registered lists the processes that hold a lease, in name order.
	// Those that are not members of Epoch wait to join.
	Registered []Member
	// Waiting says what the next epoch is waiting for, if one is wanted.
	Waiting string

	_ struct{}
}

// Describe reads a job's state and changes nothing. It uses only the fields
// of cfg that name the job and lead to etcd, and waits 5 s at most.
func Describe(ctx context.Context, cfg Config) (*Snapshot, error) {
	if err := cfg.resolveJob(); err != nil {
		return nil, err
	}
	cfg.Self = Member{}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	st, err := cfg.dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot read %w", cfg.storeError(err))
	}
	defer st.Close()
	keys := cfg.keys()
	kvs, _, err := st.List(ctx, keys.job)
	if err != nil {
		return nil, fmt.Errorf("cannot read %w", cfg.storeError(err))
	}
	s := &Snapshot{}
	for _, kv := range kvs {
		switch {
		case kv.Key == keys.record:
			r, err := decode[record](kv)
			if err != nil {
				return nil, err
			}
			s.Epoch, s.Finished, s.Size = r.epoch(-1), r.Finished, r.Size
			s.Epoch.Secret = nil
		case kv.Key == keys.notice:
			if n, _ := decode[notice](kv); n != nil {
				s.Waiting = n.Status
			}
		case strings.HasPrefix(kv.Key, keys.entries):
			if e, _ := decode[entry](kv); e != nil {
				if s.Registered = append(s.Registered, e.Member); s.Epoch == nil {
					s.Size = e.Size
				}
			}
		}
	}
	slices.SortFunc(s.Registered, func(a, b Member) int { return compareNames(a.Name, b.Name) })
	return s, nil
}
