from .building import compare_runs as compare_runs
from .building import write_report as write_report
from .columns import changed_rows as changed_rows
from .differences import paired_differences as paired_differences
from .export import export_images as export_images
from .pages import notebook_html as notebook_html
from .pages import write_diagnosis as write_diagnosis
