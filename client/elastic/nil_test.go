package elastic_test

import (
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
)

func TestAGroupThatNewDidNotMakeIsHarmless(t *testing.T) {
	for _, g := range []*elastic.Group{nil, {}} {
		g.Leave()
		if g.Committed() != 0 || g.Rank() != client.NoRank || g.Size() != 0 || g.Finish(t.Context()) == nil || g.Close() != nil {
			t.Errorf("%v acts as if it were in a job", g)
		}
	}
}
