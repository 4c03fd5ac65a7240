"""Analyses a CSV over several calls, and saves a chart.

python examples/data_analysis.py [CHART.png]
"""

import sys
import tempfile
from pathlib import Path

from spacebox import Dataset, Sandbox

SALES = """month,region,revenue
1,north,120
1,south,80
2,north,150
2,south,70
3,north,170
3,south,110
"""

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "sales.csv").write_text(SALES)
    Dataset.upload("example-sales", folder)  # Once, however many sandboxes read it.

with Sandbox.create("code-interpreter", datasets={"/data": "example-sales"}) as box:

    def run(code):
        execution = box.run_code(code)
        if execution.error:
            sys.exit(f"{execution.error.name}: {execution.error.value}")
        return execution

    run("import pandas as pd; sales = pd.read_csv('/data/sales.csv')")
    print(run("sales.groupby('region').revenue.sum().to_dict()").text)

    box.suspend()  # It holds no VM while a model thinks, and `sales` is still there afterwards.
    box.wake()

    drawn = run("sales.pivot(index='month', columns='region', values='revenue').plot.bar();")
    chart = Path(sys.argv[1] if sys.argv[1:] else "chart.png")
    chart.write_bytes(next(each.png for each in drawn.results if each.png))
    print("saved", chart)

Dataset.delete("example-sales")
