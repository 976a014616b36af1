package timeline

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

// ReadDir reads the records of the latest run in a folder, of the given job unless
// that is empty. It also says which files it left out, and why.
func ReadDir(dir, job string) (ranks []Rank, skipped []string, err error) {
	files, err := os.ReadDir(dir)
	if err != nil {
		return nil, nil, err
	}
	var latest *pb.GetRecordResponse
	for _, f := range files {
		if !strings.HasSuffix(f.Name(), ".record.json") {
			continue
		}
		record := new(pb.GetRecordResponse)
		text, err := os.ReadFile(filepath.Join(dir, f.Name()))
		if err == nil {
			err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(text, record)
		}
		switch {
		case err != nil:
			skipped = append(skipped, fmt.Sprintf("%q: %v", f.Name(), err))
		case record.GetTime() == nil:
			skipped = append(skipped, fmt.Sprintf("%q: it is not a record", f.Name()))
		case job == "" || record.GetJob() == job:
			ranks = append(ranks, Rank{Record: record})
			if latest == nil || record.GetTime().AsTime().After(latest.GetTime().AsTime()) {
				latest = record
			}
		}
	}
	ranks = slices.DeleteFunc(ranks, func(r Rank) bool {
		other := r.Record.GetJob() != latest.GetJob() || r.Record.GetRun() != latest.GetRun()
		if other {
			skipped = append(skipped, fmt.Sprintf("%q of job %q: it is from an earlier run, or another job", r.Record.GetName(), r.Record.GetJob()))
		}
		return other
	})
	slices.SortStableFunc(ranks, func(a, b Rank) int {
		return cmp.Or(cmp.Compare(b.Record.GetEpoch(), a.Record.GetEpoch()), cmp.Compare(a.Record.GetRank(), b.Record.GetRank()))
	})
	return ranks, skipped, nil
}
